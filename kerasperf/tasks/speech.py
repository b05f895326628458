"""Speech recognition."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from kerasperf import models
from kerasperf.backend.internals import compute_in_float32
from kerasperf.data import speech
from kerasperf.data.speech.batches import count_frames
from kerasperf.data.speech.settings import load_settings, save_settings
from kerasperf.distribute import job
from kerasperf.layers.tracing import traced
from kerasperf.models import ctc, registry
from kerasperf.models.acoustic import STRIDE
from kerasperf.runtime.errors import InputError, import_extra
from kerasperf.runtime.storage.paths import Location
from kerasperf.tasks.predictions import file_lines
from kerasperf.tasks.settings import TaskSettings
from kerasperf.tasks.speech_identity import sound_of
from kerasperf.tasks.task import Task, TrainingData

if TYPE_CHECKING:  # it needs TensorFlow
    from kerasperf.exports.pipeline import Pipeline

STORED = "speech.json"
SYNTHETIC_FRAMES = 256


class Speech(Task[TaskSettings]):
    """Trains on a manifest of recordings with a CTC loss, and scores word and character errors."""

    objects = "frames"
    data_flags = "--train_manifest"
    evaluation_settings = ("beam_size",)
    quality = ("wer", "min")

    def __init__(self, config: TaskSettings) -> None:
        super().__init__(config)
        _check(config)
        self._batch_size = config.batch_size or 1
        self._features = speech.Features.named(config.features)
        self._alphabet = speech.Alphabet()
        self._batches: speech.SpeechBatches | None = None
        self._identity: dict[str, Any] = {}
        self._evaluation_clips: speech.Recordings | None = None

    @property
    def has_real_data(self) -> bool:
        return self.config.train_manifest is not None

    def training_data(self, first_step: int = 0) -> TrainingData:
        config = self.config
        self._alphabet = speech.Alphabet.parse(config.alphabet, config.encoding)
        if self.own and (run := self.own.run_beside(STORED)):
            self._features, learnt = load_settings(run / STORED)
            self._alphabet = self._alphabet if config.alphabet else learnt
        if config.train_manifest is None:
            dataset = speech.synthetic_speech(
                self._batch_size,
                config.sequence_length or SYNTHETIC_FRAMES,
                self._features,
                self._alphabet,
                stride=STRIDE,
                seed=config.seed,
            )
            return TrainingData(dataset, None, count_frames)
        batches = self._batches or self._open(config.train_manifest)
        return TrainingData(
            batches.dataset(first_step), batches.steps_per_epoch, count_frames, self._identity
        )

    def create_model(self) -> Any:
        if self.own:
            sizes = {"classes": self._alphabet.size, "features": self._features.size}
            model = self.own.create_as(models.AcousticModel, **sizes)
            if (model.classes, model.features) != tuple(sizes.values()):
                raise InputError(
                    f"{self.own.name} has {model.classes} classes and takes {model.features} "
                    f"features, but the data has {sizes['classes']}, with the blank, and "
                    f"{sizes['features']}. Give its --alphabet, or a function that takes `classes` "
                    "and `features`."
                )
            compute_in_float32(model.head)  # a file of float32 does not tell it from the others
            return model
        given = {name: getattr(self.config, name) for name in ("dropout", "conv_layout")}
        return models.create(
            self.config.model,
            classes=self._alphabet.size,
            features=self._features.size,
            **{name: value for name, value in given.items() if value is not None},
        )

    def loss(self) -> Any:
        return models.CTCLoss()

    def examples(self) -> dict[str, int]:
        return self._batches.examples() if self._batches else {"used": 0, "skipped": 0}

    def rates(self, speed: Mapping[str, Any]) -> dict[str, float | None]:
        frames = speed["objects_per_second"]
        return {"audio_seconds_per_second": frames and frames * self._features.frame_seconds}

    def save(self, folder: Location) -> None:
        save_settings(folder / STORED, self._features, self._alphabet)

    def restore(self, folder: Location | None) -> None:
        if folder is None:
            raise InputError("Give --results_dir: the folder of a trained model.")
        self._note_run(folder)
        self._features, self._alphabet = load_settings(folder / STORED)

    def evaluation_identity(self) -> str | None:
        self._evaluation_batches()  # opens the clips
        clips = self._evaluation_clips
        return None if clips is None else clips.digest + sound_of(clips)

    def labels(self) -> list[str]:
        return [*self._alphabet.characters, ""]  # the blank is last

    def check_restored(self, model: Any) -> None:
        stored = (self._features.size, self._alphabet.size)
        if stored != tuple(getattr(model, name, None) for name in ("features", "classes")):
            raise InputError(
                f"{self.config.results_dir}: {STORED} has {stored[0]} features and {stored[1]} "
                "classes, which are not those of the model. Both must come from one run."
            )

    @property
    def has_evaluation_data(self) -> bool:
        return self.config.eval_manifest is not None

    def evaluate(self, model: Any) -> dict[str, Any]:
        clip_losses = traced(
            ctc.clip_losses,
            keras.KerasTensor((None, None), "int32"),
            keras.KerasTensor((None, None, self._alphabet.size)),
        )
        own: list[tuple[Any, ...]] = []
        for batch in self._evaluation_batches():
            logits = model.predict_on_batch((batch.features, batch.frames))
            found = keras.ops.convert_to_numpy(clip_losses(batch.labels, logits))
            losses: Any = [
                float(x) if ok else None for x, ok in zip(found, batch.has_loss, strict=True)
            ]
            own += zip(batch.clips, batch.references, self._texts(logits), losses, strict=False)
        parts = job.engine().gather_objects(own, "transcripts")
        _, references, texts, losses = zip(*sorted(row for p in parts for row in p), strict=True)
        losses = [loss for loss in losses if loss is not None]
        return {
            "wer": float(_jiwer().wer(list(references), list(texts))),
            "cer": float(_jiwer().cer(list(references), list(texts))),
            "eval_loss": float(np.mean(losses)) if losses else None,
            "eval_examples": len(references),
        }

    def predict(self, model: Any, source: str | None) -> Iterator[str]:
        if source is None:
            raise InputError("Give --input: an audio file, or a folder of them.")

        def results() -> Iterator[tuple[str, list[str], str | None]]:
            for batch in speech.clips_to_predict(source, self._features, self._batch_size):
                texts = self._texts(model.predict_on_batch((batch.features, batch.frames)))
                yield from zip(batch.paths, ([t] for t in texts), batch.errors, strict=True)

        return file_lines(results())

    def pipeline(self, model: Any, *, portable: bool) -> "Pipeline":
        from kerasperf.exports.speech import pipeline

        beams = self.config.beam_size
        return pipeline(model, self._features, self._alphabet, beams, portable=portable)

    def explain_data_error(self) -> None:
        if self._batches:
            self._batches.raise_if_stopped()

    def _open(self, manifest: str) -> speech.SpeechBatches:
        config = self.config
        clips = self._recordings(manifest)
        if self.has_evaluation_data:  # a fault in it should not wait for the end of training
            self._evaluation_batches()
        self._identity = {"recordings": clips.digest, "alphabet": self._alphabet.characters}
        if self.own:
            self.own.check_storable(model := self.create_model())
            self._identity |= self.own.identity(model)
        job.require_same("data", self._identity)
        self._identity["sound"] = sound_of(clips)
        self._batches = speech.SpeechBatches(
            clips,
            self._features,
            self._alphabet,
            batch_size=self._batch_size,
            stride=STRIDE,
            augmentation=speech.Augmentation.named(
                config.features,
                speed=config.speed_perturbation,
                time_masks=config.time_masks,
                frequency_masks=config.frequency_masks,
            ),
            max_duration=config.max_duration,
            seed=config.seed,
            accumulation_steps=config.accumulation_steps,
        )
        return self._batches

    def _recordings(self, manifest: str, held_out: bool = False) -> speech.Recordings:
        return speech.Recordings(
            manifest, held_out=held_out, columns=self.config.columns, encoding=self.config.encoding
        )

    def _evaluation_batches(self) -> Iterator[Any]:
        manifest = self.config.eval_manifest
        if manifest is None:
            raise InputError("Give --eval_manifest: the recordings to evaluate on.")
        if self._evaluation_clips is None:
            _jiwer()
            clips = self._recordings(manifest, held_out=True)
            if not any(self._alphabet.normalize(clips.text(clip)) for clip in range(len(clips))):
                raise InputError(
                    f"{manifest}: no transcript has a word, so there is no error rate."
                )
            job.require_same("evaluation data", {"recordings": clips.digest})
            self._evaluation_clips = clips
        return speech.evaluation_batches(
            self._evaluation_clips,
            self._features,
            self._alphabet,
            batch_size=self._batch_size,
            stride=STRIDE,
        )

    def _texts(self, logits: Any) -> list[str]:
        return [*map(self._alphabet.decode, models.ctc_decode(logits, self.config.beam_size))]


def _check(config: TaskSettings) -> None:
    """Refuses the settings that would be ignored."""
    if config.pretrained is not None:
        raise InputError(f"{config.model} has no published weights. Leave out --pretrained.")
    if config.label_smoothing:
        raise InputError("The CTC loss has no label smoothing. Leave out --label_smoothing.")
    if config.conv_layout and "conv_layout" not in registry.entry(config.model).defaults:
        raise InputError(f"--conv_layout is for DeepSpeech2. With {config.model}, leave it out.")
    if config.sequence_length is not None and config.train_manifest is not None:
        raise InputError(
            "--sequence_length is for synthetic data. With --train_manifest, leave it out; "
            "--max_duration limits real clips."
        )


def _jiwer() -> Any:
    return import_extra("jiwer", "speech", "Scoring transcripts")
