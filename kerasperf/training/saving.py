"""`kp.load_model`."""

import importlib
import zipfile
import zlib
from pathlib import Path

import keras

from kerasperf.models import registry, saved_config
from kerasperf.optimizers.distributed import check_trainable
from kerasperf.optimizers.masters.moving_statistics import build_statistics_wide
from kerasperf.optimizers.saving.compile_config import wrapping_plain
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.copies import local_copy
from kerasperf.runtime.storage.paths import Location, PathLike, checked, is_file
from kerasperf.training.adapting import adapt

# Importing these registers our classes with Keras. Others would load TensorFlow beside JAX.
REGISTERING = {
    "kerasperf.layers": ("convolution", "normalization", "pooling"),
    "kerasperf.models": (
        *("classification_loss", "ctc", "transformer_loss"),
        *registry.modules_of_classes(),
    ),
    "kerasperf.optimizers": (
        *("conv_muon", "distributed", "l2", "larc"),
        *("lazy_adam", "novograd", "schedules"),
    ),
}


class OutsideCode(InputError):
    """A file needs classes or functions that are neither Keras's nor ours, listed in `names`."""

    def __init__(self, path: Location, names: list[str]) -> None:
        self.names = ", ".join(names[:3]) + (f" and {len(names) - 3} more" * (len(names) > 3))
        super().__init__(f"{path} needs {self.names}, which kerasperf does not load for it.")


def load_model(
    path: PathLike,
    *,
    custom_objects: dict[str, object] | None = None,
    compile: bool = True,
) -> keras.Model:
    """Opens a `.keras` file, ours or stock Keras's, ready to go on as after `kp.compile`.

    It runs no code from the file: Keras's safe mode is on.

    Args:
        path: The file, or its URL.
        custom_objects: The user's own classes by name, as for `keras.saving.load_model`.
        compile: Whether to restore the optimizer and the loss too.
    """
    if not is_file(path := checked(path)):
        raise InputError(f"{path}: there is no such file.")
    with local_copy(path) as file:
        return _load(path, file, custom_objects, compile)


def _load(
    path: str, file: Path, custom_objects: dict[str, object] | None, compile: bool
) -> keras.Model:
    if not path.endswith(".keras") or not zipfile.is_zipfile(file):
        raise InputError(f"{path}: this is not a .keras file, or it was cut short.")
    if not _is_sound(file):
        raise InputError(f"{path}: it is damaged; its content does not match its checksums.")
    for package, modules in REGISTERING.items():
        for module in modules:
            importlib.import_module(f"{package}.{module}")
    build_statistics_wide()
    with wrapping_plain(_can_be_trained):
        model = keras.saving.load_model(file, custom_objects, compile=compile, safe_mode=True)
    if model.compiled:
        adapt(model)
    return model


def _can_be_trained(model: keras.Model) -> bool:
    """One that cannot, such as one with float8 weights, still opens, with its plain optimizer."""
    try:
        check_trainable(model.trainable_weights)
    except InputError:
        return False
    return True


def _is_sound(path: Path) -> bool:
    """After a wrong checksum Keras reads again with seeks, which Python 3.12 does not check."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError):
        return False


def open_model(path: Location, trusted: tuple[str, ...] = ()) -> keras.Model:
    """A model without its optimizer, for which no module is imported but those in `trusted`."""
    if not is_file(path):
        raise InputError(f"{path}: there is no such file.")
    try:
        with local_copy(path) as file:
            outside = saved_config.outside_code(saved_config.read(file))
            if names := [name for name in outside if not name.startswith(trusted)]:
                raise OutsideCode(path, names)
            return _load(str(path), file, None, compile=False)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        cause = str(error).splitlines()[0][:200]
        raise InputError(f"{path}: the model cannot be loaded: {cause}") from error
