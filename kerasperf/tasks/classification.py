"""Image classification."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from kerasperf import models
from kerasperf.analysis import record
from kerasperf.backend.interface.steps import Batch
from kerasperf.data import images
from kerasperf.distribute import job
from kerasperf.models import registry
from kerasperf.models.classification_loss import SmoothedCrossentropy, TopK
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import Location, location
from kerasperf.tasks.own import classifier
from kerasperf.tasks.own.building import USUAL_SIZE
from kerasperf.tasks.predictions import file_lines
from kerasperf.tasks.settings import TaskSettings
from kerasperf.tasks.task import Task, TrainingData

if TYPE_CHECKING:  # the readers need TensorFlow, and synthetic data does not
    from kerasperf.data.images.layout import ImageData
    from kerasperf.data.images.split import ImageSplit
    from kerasperf.exports.pipeline import Pipeline

STORED = "images.json"
_USUAL = {"image_size": USUAL_SIZE, "classes": 0}  # until a user's model is built
_SMALLEST = 32  # the side that a user's model is taken to manage, as keras.applications do


class Classification(Task[TaskSettings]):
    """Trains on class folders or TFRecords, and scores top-1 and top-5 accuracy."""

    objects = "images"
    data_flags = "--data_dir"
    quality = ("top1", "max")

    def __init__(self, config: TaskSettings) -> None:
        super().__init__(config)
        defaults = _USUAL if self.own else registry.entry(config.model).defaults
        self._transform = images.ImageTransform(
            size=config.image_size or defaults["image_size"],
            augmentation=config.augmentation,
            eval_crop_fraction=config.eval_crop_fraction,
            data_format=config.data_format,
        )
        self._class_names = [str(number) for number in range(defaults["classes"])]
        self._batch_size = config.batch_size or 1
        self._dtype = keras.config.dtype_policy().compute_dtype
        self._data: ImageData | None = None
        self._published = False
        self._fitted: Any = None  # the user's model, from when it is built until it is asked for
        self._class_weights: list[Any] = []

    @property
    def has_real_data(self) -> bool:
        return self.config.data_dir is not None

    def training_data(self, first_step: int = 0) -> TrainingData:
        config = self.config
        if config.data_dir is None:
            self._fit_own(None, trains=True)
            dataset = images.synthetic_images(
                self._transform,
                self._batch_size,
                len(self._class_names),
                self._dtype,
                seed=config.seed + job.rank(),
                soft_labels=config.mixup > 0,
            )
            return TrainingData(dataset, None)
        self._data = self._open(config.data_dir)
        self._class_names = self._data.class_names
        if self._data.train is None:
            raise InputError(f"{config.data_dir} has no training images, only held-out ones.")
        self._data.train.check_trainable()
        identity: dict[str, Any] = {"images": len(self._data.train), "classes": self._class_names}
        identity["content"] = self._data.train.fingerprint()
        identity |= self._fit_own(self._class_names, trains=True)
        job.require_same("data", identity)
        batches = self._data.train.for_training(
            self._transform,
            self._batch_size,
            seed=config.seed,
            mixup=config.mixup,
            first_step=first_step,
            dtype=self._dtype,
        )
        return TrainingData(batches.dataset, batches.steps_per_epoch, identity=identity)

    def create_model(self) -> Any:
        if self.own:
            if self._fitted is None:
                classes = len(self._class_names)
                return classifier.fitted(self.own, self.config, classes, self._transform).model
            model, self._fitted = self._fitted, None
            return model
        return models.create(
            self.config.model,
            classes=len(self._class_names),
            image_size=self._transform.size,
            data_format=self._transform.data_format,
            pretrained=self.config.pretrained,
        )

    def over_the_run(
        self, model: Any, dataset: Iterable[Batch], first: int, steps: int
    ) -> Iterable[Batch]:
        if not self.config.progressive_resizing:
            return dataset
        from kerasperf.data.images.growth import growing

        model.input_spec = keras.InputSpec(ndim=4)  # it is not stored with the model
        smallest = _SMALLEST if self.own else registry.entry(self.config.model).smallest_image
        return growing(dataset, self._transform, smallest, first, steps)

    def loss(self) -> Any:
        return SmoothedCrossentropy(self.config.label_smoothing)

    def metrics(self) -> list[Any]:
        return [TopK(1), TopK(5)]

    def examples(self) -> dict[str, int]:
        if self._data is None or self._data.train is None:
            return {"used": 0, "skipped": 0}
        skipped = self._count_broken(self._data.train)
        return {"used": len(self._data.train) - skipped, "skipped": skipped}

    def save(self, folder: Location) -> None:
        stored = {"classes": self._class_names, "transform": dataclasses.asdict(self._transform)}
        record.write_json(folder / STORED, stored)

    def restore(self, folder: Location | None) -> None:
        if folder is None and self.own:
            self._fit_own(None, trains=False)
            return
        if folder is None:
            self._class_names = models.pretrained.class_names(str(self.config.pretrained))
            self._published = True
            if not self._class_names:
                raise InputError(f"{self.config.pretrained}: its config.json names no classes.")
            return
        self._note_run(folder)
        self._read_stored(folder)

    def _read_stored(self, folder: Location) -> None:
        stored = record.read_json(folder / STORED)
        try:
            self._class_names = [str(name) for name in stored["classes"]]
            self._transform = images.ImageTransform(**stored["transform"])
        except InputError as error:
            raise InputError(f"{folder / STORED}: {error}") from error
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{folder / STORED}: it lacks the classes or the transform."
            ) from error

    def evaluation_identity(self) -> str | None:
        return self._data.val.fingerprint() if self._data and self._data.val else None

    def labels(self) -> list[str]:
        return self._class_names

    def class_weights(self) -> list[Any]:
        return self._class_weights

    def check_restored(self, model: Any) -> None:
        if self.own:  # it was fitted to them
            return
        stored = self._transform.shape, len(self._class_names)
        wanted = tuple(model.input_shape[1:]), model.output_shape[-1]
        if stored != wanted:
            raise InputError(
                f"{location(str(self.config.results_dir), STORED)}: its image shape and number of "
                f"classes are {stored}, but the model's are {wanted}."
            )

    @property
    def has_evaluation_data(self) -> bool:
        return self._data is not None and self._data.val is not None

    def evaluate(self, model: Any) -> dict[str, Any]:
        self._data = self._data or self._open_for_evaluation()
        split = self._data.val or self._data.train
        assert split is not None  # `open_images` refuses a folder with neither
        if self._data.val is None:
            notice(f"{self.config.data_dir} has no validation images; scoring the training ones.")
        batches = split.for_evaluation(self._transform, self._batch_size, dtype=self._dtype)
        found = model.evaluate(batches.dataset, verbose=0, return_dict=True)
        skipped = self._count_broken(split)
        return {
            "top1": found["top1"],
            "top5": found["top5"],
            "eval_loss": found["loss"],
            "eval_examples": len(split) - skipped,
        }

    def predict(self, model: Any, source: str | None) -> Iterator[str]:
        if source is None:
            raise InputError("Give --input: an image, or a folder of images.")
        return file_lines(self._classify(model, source))

    def pipeline(self, model: Any, *, portable: bool) -> "Pipeline":
        from kerasperf.exports.images import pipeline

        return pipeline(model, self._transform, self._class_names, portable=portable)

    def explain_data_error(self) -> None:
        for split in (self._data.train, self._data.val) if self._data else ():
            if split is not None:
                split.raise_if_stopped()

    def _fit_own(self, names: list[str] | None, *, trains: bool) -> dict[str, str]:
        """Builds the user's model for these classes, or its own. Returns what identifies it."""
        if self.own is None:
            return {}
        if self._fitted is None:
            if run := self.own.run_beside(STORED):
                self._read_stored(run)
            fitted = classifier.fitted(
                self.own,
                self.config,
                len(names) if names else None,
                self._transform if run else None,
                trains=trains,
                has_other_classes=bool(run) and names != self._class_names,
            )
            if names and trains:
                self.own.check_storable(fitted.model)
            self._fitted, self._transform = fitted.model, fitted.transform
            self._class_weights = fitted.class_weights
            if not run:
                self._class_names = [str(number) for number in range(fitted.classes)]
                self._published = not trains
        self._class_names = names or self._class_names
        return self.own.identity(self._fitted)

    def _classify(self, model: Any, source: str) -> Iterator[tuple[str, list[str], str | None]]:
        for batch in images.images_to_predict(
            source, self._transform, self._batch_size, self._dtype
        ):
            chances = keras.ops.convert_to_numpy(
                keras.ops.softmax(model.predict_on_batch(batch.images))
            )
            for path, row, error in zip(batch.paths, chances, batch.errors, strict=True):
                best = int(np.argmax(row))
                yield path, [self._class_names[best], f"{row[best]:.4f}"], error

    def _open_for_evaluation(self) -> "ImageData":
        if self.config.data_dir is None:
            raise InputError("Give --data_dir: the images to evaluate on.")
        if self._published:  # ImageNet's folders are not named as its labels are, but sort alike
            data = self._open(self.config.data_dir)
            if len(data.class_names) == len(self._class_names):
                return data
            if self.own and not all(map(str.isdecimal, data.class_names)):
                raise InputError(
                    f"{self.own.name} tells {len(self._class_names)} classes apart, but "
                    f"{self.config.data_dir} has {len(data.class_names)}. Give each a folder."
                )
        return self._open(self.config.data_dir, self._class_names)

    def _open(self, data_dir: str, class_names: list[str] | None = None) -> "ImageData":
        return images.open_images(
            data_dir, class_names, columns=self.config.columns, encoding=self.config.encoding
        )

    def _count_broken(self, split: "ImageSplit") -> int:
        found = job.engine().gather_objects(split.tally().skipped, "broken images")
        broken = {name for names in found for name in names}
        split.raise_if_stopped(broken)
        return len(broken)
