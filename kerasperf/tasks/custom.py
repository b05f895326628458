"""Timing a model of the user's own, whatever its inputs and outputs."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NoReturn

import keras
import numpy as np

from kerasperf import backend
from kerasperf.distribute import job
from kerasperf.distribute.sharding import as_shard
from kerasperf.models.serving import SequenceModel
from kerasperf.models.translator import TranslationModel
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import Location
from kerasperf.tasks.own import synthetic
from kerasperf.tasks.own.precision import set_precision
from kerasperf.tasks.own.probing import probe
from kerasperf.tasks.settings import TaskSettings
from kerasperf.tasks.task import Task, TrainingData, create


class Custom(Task[TaskSettings]):
    """Trains on one made-up batch, with the squared error of each float output as the loss."""

    objects = "samples"
    data_flags = "--data_dir, --train_source and --train_target, or --train_manifest"
    quality = ("loss", "min")

    def __init__(self, config: TaskSettings) -> None:
        super().__init__(config)
        self._model: Any = None
        self._loss: Any = None

    @property
    def has_real_data(self) -> bool:
        return False

    def create_model(self) -> Any:
        return self._model

    def training_data(self, first_step: int = 0) -> TrainingData:
        assert self.own is not None  # no model of the zoo has this task
        config, side = self.config, self.config.image_size
        model = self.own.create(
            {"image_size": side, "input_shape": (side, side, 3)} if side else {}
        )
        if isinstance(model, SequenceModel):
            return self._as_its_task(
                "translation" if isinstance(model, TranslationModel) else "speech"
            )
        self._model = model
        inputs = synthetic.random_inputs(model, config, config.seed + job.rank())
        outputs = probe(model, inputs, config.model, synthetic.SIZES).outputs
        set_precision(model, config.model)  # of the layers that were made only as it was built
        outputs, chance = keras.tree.lists_to_tuples(outputs), np.random.default_rng(config.seed)

        def loss_of(output: Any) -> str | None:
            return "mse" if "float" in keras.backend.standardize_dtype(output.dtype) else None

        self._loss = keras.tree.map_structure(loss_of, outputs)
        targets = keras.tree.map_structure(
            lambda y: chance.random(tuple(y.shape), "float32"), outputs
        )
        return TrainingData(as_shard(backend.inputs.repeated((inputs, targets))), None)

    def loss(self) -> Any:
        return self._loss

    def examples(self) -> dict[str, int]:
        return {"used": 0, "skipped": 0}

    @property
    def has_evaluation_data(self) -> bool:
        return False

    def save(self, folder: Location) -> None:
        self._refuse()

    def restore(self, folder: Location | None) -> None:
        self._refuse()

    def evaluate(self, model: Any) -> dict[str, Any]:
        self._refuse()

    def predict(self, model: Any, source: str | None) -> Iterator[str]:
        self._refuse()

    def _as_its_task(self, name: str) -> TrainingData:
        """Such a model has its task's synthetic data and loss."""
        task = create(dataclasses.replace(self.config, task=name))
        data = task.training_data()
        self._model, self._loss = task.create_model(), task.loss()
        vars(self).update(objects=task.objects, rates=task.rates)
        return data

    def _refuse(self) -> NoReturn:
        raise InputError(f"{self.config.model} was only timed. `train` it with {self.data_flags}.")
