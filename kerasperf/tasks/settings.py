"""The settings that choose a task's model, data and loss."""

import dataclasses

from kerasperf.models import registry, sources
from kerasperf.runtime.errors import check_choice

TASKS = ("classification", "translation", "speech", "custom")
# The mean and the divisor of red, green and blue, from pixels of 0 to 255. caffe is also BGR.
PIXEL_SCALES = {
    "0..255": ((0.0,) * 3, (1.0,) * 3),
    "0..1": ((0.0,) * 3, (255.0,) * 3),
    "-1..1": ((127.5,) * 3, (127.5,) * 3),
    "imagenet": ((123.68, 116.28, 103.53), (58.395, 57.12, 57.385)),
    "caffe": ((123.68, 116.779, 103.939), (1.0,) * 3),
}


@dataclasses.dataclass(frozen=True)
class TaskSettings:
    """The part of a run's settings that a task reads. `cli/flag_table.py` describes each.

    `task` has no flag. It is None for a model of the zoo, and else follows from the data.
    """

    model: str
    results_dir: str | None = None
    seed: int = 0

    batch_size: int | None = None

    label_smoothing: float = 0.0
    accumulation_steps: int = 1

    precision: str = "mixed_float16"

    encoding: str | None = None
    columns: str | None = None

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

    task: str | None = None
    pixel_scale: str | None = None

    @property
    def task_name(self) -> str:
        if not sources.is_own(self.model):
            return registry.entry(self.model).task
        check_choice("task", self.task, TASKS)
        return str(self.task)
