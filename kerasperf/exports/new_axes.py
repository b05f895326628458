"""Traces `x[:, None]` as `tf.expand_dims`, in a graph that goes to another runtime.

LiteRT's converter turns a slice's new axes into a reshape, which fails if two sizes vary.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kerasperf.backend.adapter import wrap_class
from kerasperf.layers import routes


def install() -> None:
    wrap_class(tf.Tensor, "__getitem__", _sliced)


def _sliced(usual: Callable[..., tf.Tensor], x: tf.Tensor, index: Any, **options: Any) -> tf.Tensor:
    parts = index if isinstance(index, tuple) else (index,)
    if not (routes.is_portable() and any(part is None for part in parts)):
        return usual(x, index, **options)
    dots = next((place for place, part in enumerate(parts) if part is Ellipsis), len(parts))
    for place in (*range(dots), *range(-1, dots - len(parts), -1)):  # from both ends inwards
        if parts[place] is None:
            x = tf.expand_dims(x, place)
    return usual(x, tuple(slice(None) if part is None else part for part in parts), **options)
