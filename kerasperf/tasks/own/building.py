"""Makes the user's model from its file or its function, or opens it from its run."""

import contextlib
import functools
import hashlib
import importlib
import inspect
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from kerasperf import backend
from kerasperf.analysis import record
from kerasperf.backend import promotion
from kerasperf.backend.adapter import replaced
from kerasperf.backend.internals import layers_of
from kerasperf.layers import stock
from kerasperf.models import saved_config, sources
from kerasperf.runtime.errors import InputError, JobError, StorageError, suggestion
from kerasperf.runtime.storage.copies import local_copy
from kerasperf.runtime.storage.paths import Location, is_file, location
from kerasperf.tasks.own.precision import set_precision
from kerasperf.training.saving import OutsideCode, open_model

USUAL_SIZE, USUAL_VOCABULARY = 224, 8000
# What a function gets for an argument that has no default, where neither flags nor data tell.
_USUAL = {
    **{"classes": 1000, "image_size": USUAL_SIZE, "input_shape": (USUAL_SIZE, USUAL_SIZE, 3)},
    **{"vocabulary_size": USUAL_VOCABULARY, "features": 64},
}
# Keras's safe mode loads their classes too.
_TRUSTED_BY_KERAS = ("keras_hub.", "keras_cv.", "keras_nlp.")
_OTHER_NAMES = {"num_classes": "classes", "vocab_size": "vocabulary_size"}
_SCALARS = (bool, int, float, str)


class OwnModel:
    """The value of `--model`, where that is a file or a function.

    Attributes:
        run: The folder of the run whose model is wanted, or None for a new model.
    """

    def __init__(self, model: str) -> None:
        self.name = model
        self.run: Location | None = None
        self._digest = ""

    def create(self, known: Mapping[str, Any]) -> keras.Model:
        """A new model under the global policy. For a `run`, one that can take its weights.

        A function gets those of the `known` arguments that it has.
        """
        model = self._from_run()
        if model is None:
            model = self._from_file() if sources.is_file(self.name) else self._call(known)
        takes = inspect.signature(model.compile).parameters.values()
        if not any(one.name == "loss" or one.kind is one.VAR_KEYWORD for one in takes):
            raise InputError(
                f"{self.name} has a `compile` of its own that takes no loss, so no command can "
                "train it. Use kp.compile and kp.callbacks.Throughput in a script instead."
            )
        set_precision(model, self.name)
        for layer in layers_of(model):
            stock.speed_up(layer)  # which, unlike `kp.accelerate`, changes nothing that is saved
        return model

    def create_as(self, kind: type, **sizes: int) -> Any:
        """`create`, for a task that needs the methods of this class."""
        model = self.create(sizes)
        if not isinstance(model, kind):
            raise InputError(
                f"For this data, {self.name} must be a subclass of kp.models.{kind.__name__}, "
                f"whose methods the decoding needs. Received: a {type(model).__name__}."
            )
        return model

    def run_beside(self, stored: str) -> Location | None:
        """The folder of the run that saved this file, if it has the task's file `stored`."""
        if self.run is None and isinstance(self.name, sources.Named) and sources.is_file(self.name):
            file = location(self.name)
            if file.name == record.MODEL and is_file(file.parent / stored):
                return file.parent
        return None

    def identity(self, model: keras.Model) -> dict[str, str]:
        """What must not change before a run is resumed: the file, or the function's layers."""
        layers = json.dumps([_outline(layer) for layer in layers_of(model)]).encode()
        return {"the model it is for": self._digest or hashlib.sha256(layers).hexdigest()}

    def check_storable(self, model: keras.Model) -> None:
        """So that no training is lost to a model that turns out not to save."""
        with failing_as(f"{self.name} could not be saved", "Give that class a get_config method."):
            json.dumps(keras.saving.serialize_keras_object(model))

    def _from_run(self) -> keras.Model | None:
        """The run's own file is used if that needs no code, since the source may have changed."""
        needs = "The run has saved no model yet"
        files = [self.run / n for n in (record.MODEL, record.INITIAL_MODEL)] if self.run else []
        if file := next(filter(is_file, files), None):
            try:
                return open_model(file)
            except OutsideCode as error:
                needs = f"{file} needs {error.names}"
        if not isinstance(self.name, sources.Named):
            raise InputError(
                f"{needs}, and no code is loaded on the word of a run's record. If you trust it, "
                f"add --model={self.name}"
            )
        return None

    def _from_file(self) -> keras.Model:
        try:
            model = open_model(location(self.name), _TRUSTED_BY_KERAS)
        except OutsideCode as error:
            raise InputError(
                f"{self.name} needs {error.names}, which safe mode does not load. Give "
                "--model=package.module:function, with a function that returns the model; it may "
                "call keras.saving.load_model with your custom_objects."
            ) from error
        digest = hashlib.sha256(json.dumps(list(map(_outline, layers_of(model)))).encode())
        for weight in model.weights:
            digest.update(keras.ops.convert_to_numpy(weight).tobytes())
        self._digest = digest.hexdigest()
        return model

    def _call(self, known: Mapping[str, Any]) -> keras.Model:
        function, arguments = _imported(self.name), {}
        for name, parameter in inspect.signature(function).parameters.items():
            meant, is_needed = _OTHER_NAMES.get(name, name), parameter.default is parameter.empty
            offered = {**_USUAL, **known} if is_needed else known
            if meant in offered:
                arguments[name] = offered[meant]
            elif is_needed and parameter.kind not in (
                parameter.VAR_POSITIONAL,
                parameter.VAR_KEYWORD,
            ):
                raise InputError(
                    f"{self.name} needs the argument `{name}`, but can be given only "
                    f"{', '.join(offered)}. Give `{name}` a default."
                )
        with failing_as(f"{self.name} failed"):
            model = function(**arguments)
        if not isinstance(model, keras.Model):
            raise InputError(
                f"{self.name} must return a keras.Model. Received: {type(model).__name__}."
            )
        return model


def load_trained(model: keras.Model, path: Location) -> None:
    """Gives `model` the weights of a run's file, and its layers that were moved to float32."""
    with local_copy(path) as file:
        with (
            failing_as(f"{path} does not fit the model as it is built now"),
            replaced(model, optimizer=None),
        ):
            model.load_weights(file)
        places = saved_config.read(file).get(promotion.STORED, ())
    promotion.promote(model, promotion.parts_at(model, places))


@contextlib.contextmanager
def failing_as(what: str, cure: str = "") -> Iterator[None]:
    """Words an error in the user's code or model, with the last line outside any package."""
    try:
        yield
    except (InputError, JobError, StorageError, MemoryError):
        raise
    except Exception as error:
        if backend.setup.is_out_of_memory(error):
            raise MemoryError from error
        frames = [f for f in traceback.extract_tb(error.__traceback__) if _is_users(f.filename)]
        where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        cause = " ".join(str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").split())
        cause = cause.partition(" Arguments received by ")[0][:400].rstrip(".")
        if "float16" in cause or "half" in cause:
            cure = "If it needs float32 throughout, give --precision=float32."
        raise InputError(
            f"{what}{where}: {type(error).__name__}: {cause}. {cure}".strip()
        ) from error


def _is_users(file: str) -> bool:
    ours = os.path.dirname(os.path.dirname(inspect.getfile(sources)))
    return not file.startswith(("<", ours, sys.base_prefix + "/lib", sys.prefix + "/lib"))


def _imported(name: str) -> Callable[..., Any]:
    module, _, function = name.partition(":")
    if os.getcwd() not in sys.path:  # as for `python -m`, which starts a job's workers
        sys.path.insert(0, os.getcwd())
    with failing_as(f"{module} cannot be imported"):
        try:
            found: Any = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            raise InputError(
                f"--model={name}: there is no module {error.name}. Install it, put its folder in "
                "PYTHONPATH, or run the command there."
            ) from error
    target: Any = functools.reduce(lambda at, n: getattr(at, n, None), function.split("."), found)
    if not callable(target) or isinstance(target, keras.Layer):
        raise InputError(
            f"--model={name}: {module} has no function {function} that makes a model."
            f"{'' if target else suggestion(function, dir(found))}"
        )
    return target


def _outline(layer: keras.Layer) -> list[Any]:
    """Its class, shapes and plain settings. Names and seeds may differ between processes."""
    config = layer.get_config() if promotion.is_one_piece(layer) else {}
    plain = {
        k: v for k, v in config.items() if isinstance(v, _SCALARS) and k not in ("name", "seed")
    }
    return [type(layer).__name__, [list(weight.shape) for weight in layer.weights], plain]
