"""The looks behind Keras's public API that `Throughput` takes at its `fit` and its callbacks."""

import inspect
import sys
import threading
from collections.abc import Callable
from types import FrameType

import keras


def calling_list(callback: keras.callbacks.Callback) -> keras.callbacks.CallbackList | None:
    """The list that is calling `callback`, which Keras does not tell it.

    None if that has moved. The time of callbacks is then unknown, and training goes on.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is keras.callbacks.CallbackList.on_train_begin.__code__:
            found = frame.f_locals["self"]
            return found if any(member is callback for member in found.callbacks) else None
        frame = frame.f_back
    return None


def while_fitting() -> Callable[[], bool]:
    """Lets another thread ask whether the `fit` that is calling still runs, or has raised."""
    thread, fits = threading.get_ident(), _fits_at(inspect.currentframe())[:1]

    def is_running() -> bool:
        return any(fit in _fits_at(sys._current_frames().get(thread)) for fit in fits)

    return is_running


def _fits_at(frame: FrameType | None) -> list[FrameType]:
    found = []
    while frame is not None:
        found += [frame] if frame.f_code.co_name == "fit" else []
        frame = frame.f_back
    return found
