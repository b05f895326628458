"""The settings that choose a task's model, data and loss."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class TaskSettings:
    """The part of a run's settings that a task reads. `cli/flag_table.py` describes each."""

    model: str
    results_dir: str | None = None
    seed: int = 0

    batch_size: int | None = None

    label_smoothing: float = 0.0
    accumulation_steps: int = 1

    precision: str = "mixed_float16"

    data_dir: str | None = None
    image_size: int | None = None
    data_format: str = "channels_last"
    augmentation: str = "resized_crop"
    eval_crop_fraction: float = 0.875
    mixup: float = 0.0
    progressive_resizing: bool = False
    pretrained: str | None = None

    train_source: str | None = None
    train_target: str | None = None
    eval_source: str | None = None
    eval_target: str | None = None
    vocabulary: str | None = None
    vocabulary_size: int | None = None
    cache_dir: str | None = None
    batch_tokens: int | None = None
    packing: bool = False
    max_length: int = 256
    sequence_length: int | None = None
    sharing: str = "all"
    dropout: float | None = None
    beam_size: int = 4
    length_penalty: float = 0.6
    bleu_tokenizer: str = "13a"

    train_manifest: str | None = None
    eval_manifest: str | None = None
    alphabet: str | None = None
    features: str = "jasper"
    max_duration: float = 16.7
    speed_perturbation: float = 0.0
    time_masks: int = 0
    frequency_masks: int = 0
    conv_layout: str | None = None
