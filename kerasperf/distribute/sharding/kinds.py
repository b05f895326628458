"""The kinds of data that Keras takes, and what is known of where a piece of data came from."""

import enum
import sys
import types
import weakref
from typing import Any

import keras


class Origin(enum.Enum):
    PART = "kp.shard made it"
    OWN = "it is said to be this worker's own"
    DEALT = "it has a batch for each of this process's workers in turn"


# By `id`, since arrays have no hash, and neither they nor generators take attributes.
_origins: dict[int, tuple[weakref.ref[Any], Origin]] = {}


def mark(data: Any, origin: Origin) -> Any:
    """Notes the origin of this very object, for as long as it lives, and returns it."""
    key, origins = id(data), _origins
    if not isinstance(data, list | range | None):
        origins[key] = weakref.ref(data, lambda _: origins.pop(key, None)), origin
    return data


def origin_of(data: Any) -> Origin | None:
    reference, origin = _origins.get(id(data), (None, None))
    return origin if reference is not None and reference() is data else None


def is_dataset(data: object) -> bool:
    """Whether it is a `tf.data.Dataset`, which it cannot be unless TensorFlow is loaded."""
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(data, tf.data.Dataset)


def is_array(data: object) -> bool:
    """Whether it has rows: an array of any library, dense, sparse or ragged, or a table."""
    shape = getattr(data, "shape", None)
    return hasattr(shape, "__len__") and len(shape) > 0  # type: ignore[arg-type]


def comes_from(data: object, library: str, *names: str) -> bool:
    """Whether its class or a base is of that library, under one of any names. Imports nothing."""
    return any(
        kind.__module__.split(".")[0] == library and (not names or kind.__name__ in names)
        for kind in type(data).__mro__
    )


def kind_of(data: object) -> str | None:
    """The module here that handles it, if there is one."""
    if is_dataset(data):
        return "tf_data"
    if isinstance(data, keras.utils.PyDataset):
        return "py_datasets"
    if isinstance(data, types.GeneratorType):
        return "generators"
    if comes_from(data, "torch", "DataLoader"):
        return "torch_loaders"
    if comes_from(data, "grain", "MapDataset", "IterDataset", "DataLoader"):
        return "grain_data"
    return "arrays" if isinstance(data, tuple | dict | list | range) or is_array(data) else None
