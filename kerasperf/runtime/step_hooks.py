"""Runs Python around each call of a Keras model's `train_function` or `test_function`.

Callbacks see neither the batch nor the moment that the step really ends, and an optimizer has no
callback at all. Keras looks these functions up on every step, so they can be wrapped at any time.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

# hook(run, *arguments) calls run(*arguments) and returns its result, or a replacement.
Hook = Callable[..., Any]


class _Hooked:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.hooks: dict[Hashable, Hook] = {}

    def __call__(self, *arguments: Any) -> Any:
        run = self.function
        for hook in self.hooks.values():
            run = functools.partial(hook, run)
        return run(*arguments)


def add_hook(model: Any, key: Hashable, hook: Hook, function: str = "train_function") -> None:
    """Wraps the model's step and its other hooks in `hook`, unless `key` has a hook already."""
    if not isinstance(getattr(model, function), _Hooked):
        setattr(model, function, _Hooked(getattr(model, function)))
    getattr(model, function).hooks.setdefault(key, hook)


def remove_hook(model: Any, key: Hashable, function: str = "train_function") -> None:
    """Takes the hook of `key` away, if it is there."""
    hooked = getattr(model, function)
    if isinstance(hooked, _Hooked):
        hooked.hooks.pop(key, None)
        if not hooked.hooks:
            setattr(model, function, hooked.function)


def take(iterator: Iterator[Any], count: int) -> list[Any]:
    """Reads the batches of one call ahead. The step accepts `iter()` of them in their place."""
    return [batch for _, batch in zip(range(count), iterator, strict=False)]
