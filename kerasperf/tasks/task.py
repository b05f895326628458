"""What a kind of problem must provide to be trained, timed, evaluated and used."""

import abc
import dataclasses
import importlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from kerasperf import backend
from kerasperf.backend.interface.steps import Batch
from kerasperf.callbacks.throughput.batch_counts import CountObjects
from kerasperf.models import sources
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import Location
from kerasperf.tasks.own.building import OwnModel, load_trained
from kerasperf.tasks.own.probing import trained_weights
from kerasperf.tasks.settings import TaskSettings
from kerasperf.training.saving import open_model

if TYPE_CHECKING:  # it needs TensorFlow
    from kerasperf.exports.pipeline import Pipeline

Config = TypeVar("Config", bound=TaskSettings)  # a run keeps its further settings in it


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """This worker's training input.

    Attributes:
        dataset: Endless batches, as `fit` takes them.
        steps_per_epoch: The same on all workers; None for synthetic data.
        count_objects: As for `Throughput`, where a sample is not the object that is counted.
        identity: JSON values that change with the data's content, but not with its place or the
            number of workers. A run is not resumed on data for which they differ.
        former_identity: What earlier releases stored in its place, to compare their runs by.
    """

    dataset: Iterable[Batch]
    steps_per_epoch: int | None
    count_objects: CountObjects | None = None
    identity: dict[str, Any] = dataclasses.field(default_factory=dict)
    former_identity: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def identity_in_any_release(self) -> dict[str, Any]:
        return self.former_identity | self.identity


class Task(abc.ABC, Generic[Config]):
    """A model family's data, loss and measure of quality.

    Every worker has one, and all call each method together. A run calls `training_data`, or
    `restore` for a stored model, before the others: that is where a task learns its classes or
    its vocabulary.

    Attributes:
        objects: What `objects_per_second` counts, in the plural.
        data_flags: The flags that give training data, for messages.
        evaluation_settings: The settings, beside the data, that an evaluation's result depends on.
        quality: The metric of `evaluate` that picks the best checkpoint, and "max" or "min".
        own: Where the model comes from, if it is the user's own and not one of the zoo.
    """

    objects: ClassVar[str]
    data_flags: ClassVar[str]
    evaluation_settings: ClassVar[tuple[str, ...]] = ()
    quality: ClassVar[tuple[str, str]]

    def __init__(self, config: Config) -> None:
        self.config = config
        self.own = OwnModel(config.model) if sources.is_own(config.model) else None
        backend.setup.hide_fallback_line(config.precision.removeprefix("mixed_"))

    @property
    @abc.abstractmethod
    def has_real_data(self) -> bool:
        """Whether the user gave training data."""

    @abc.abstractmethod
    def training_data(self, first_step: int = 0) -> TrainingData:
        """Opens the user's data, or makes synthetic data if there is none.

        The dataset begins at batch `first_step`, counted over all epochs, and reads none before
        it. A run may call this twice.
        """

    @abc.abstractmethod
    def create_model(self) -> Any:
        """A new model that fits the data."""

    @abc.abstractmethod
    def loss(self) -> Any:
        """The training loss."""

    @abc.abstractmethod
    def examples(self) -> dict[str, int]:
        """How many training examples the job `used` and `skipped`."""

    @abc.abstractmethod
    def save(self, folder: Location) -> None:
        """Stores what `restore` needs. Called on rank 0 alone."""

    @abc.abstractmethod
    def restore(self, folder: Location | None) -> None:
        """Reads what `save` stored; with None, what comes with `config.pretrained`."""

    @property
    @abc.abstractmethod
    def has_evaluation_data(self) -> bool:
        """Whether `train` should end by evaluating."""

    @abc.abstractmethod
    def evaluate(self, model: Any) -> dict[str, Any]:
        """The whole job's metrics for a model that `compile_model` has compiled."""

    @abc.abstractmethod
    def predict(self, model: Any, source: str | None) -> Iterator[str]:
        """One line for each input in `source`, the value of --input."""

    def pipeline(self, model: Any, *, portable: bool) -> "Pipeline":
        """`predict` as a graph to export. If `portable`, of ops that ONNX and LiteRT have too."""
        raise InputError(f"`export` cannot yet take a run that was trained on {self.objects}.")

    def metrics(self) -> list[Any]:
        """The Keras metrics to compile with."""
        return []

    def over_the_run(
        self, model: Any, dataset: Iterable[Batch], first: int, steps: int
    ) -> Iterable[Batch]:
        """What `train` fits `model` on, where `dataset` begins at step `first` of `steps`."""
        return dataset

    def rates(self, speed: Mapping[str, Any]) -> dict[str, float | None]:
        """Further speed fields of the summary, from those of `Throughput.summary`."""
        return {}

    def open_model(self, path: Location) -> Any:
        """The trained model that a run saved there, after `restore` or `training_data`."""
        if self.own is None:
            return open_model(path)
        self._note_run(path.parent)
        model = self.create_model()
        load_trained(model, path)
        return model

    def fine_tunes(self, model: Any) -> bool:
        """Whether training would change weights that the user's own model has learnt before."""
        if self.own is None:
            return False
        if not model.trainable_weights:
            raise InputError(f"{self.own.name} has no weights to train. Unfreeze some layers.")
        return any(weight.trainable for weight in trained_weights(model))

    def _note_run(self, folder: Location) -> None:
        """For `restore`: from now on `create_model` gives the model as this run had it."""
        if self.own:
            self.own.run = folder

    def evaluation_identity(self) -> str | None:
        """A hash of the content that `evaluate` scores. Without one, no stored score is reused."""
        return None

    def labels(self) -> list[str]:
        """What each of the model's classes stands for, so that fine-tuning keeps what it can."""
        return []

    def class_weights(self) -> list[Any]:
        """Those of the user's new model whose last axis is the classes', if that is known."""
        return []

    def check_restored(self, model: Any) -> None:
        """Raises `InputError` if what `restore` read does not belong to this stored model."""

    def explain_data_error(self) -> None:
        """Raises the `InputError` behind an error of tf.data's, if the task's data caused it."""


def create(config: Config) -> Task[Config]:
    """The task that trains `config.model`."""
    name = config.task_name
    return getattr(importlib.import_module(f"kerasperf.tasks.{name}"), name.title())(config)
