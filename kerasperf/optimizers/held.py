"""Finds the optimizers that a model holds."""

from collections.abc import Iterator
from typing import Any

import keras
from keras.optimizers import Optimizer


def optimizers_of(model: keras.Model, *, inner: bool = True) -> list[Optimizer]:
    """Its attributes that are optimizers, those in its lists and dicts, and the `inner` ones."""
    return list({id(one): one for one in optimizers_in(vars(model), inner=inner)}.values())


def optimizers_in(value: Any, *, inner: bool = True) -> Iterator[Optimizer]:
    if isinstance(value, Optimizer):
        yield value
        names = ("inner_optimizer", "optimizers") if inner else ()
        value = [getattr(value, name, None) for name in names]
    if isinstance(value, list | tuple | dict):
        for member in list(value.values() if isinstance(value, dict) else value):
            yield from optimizers_in(member, inner=inner)
