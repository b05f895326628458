"""One thread that writes files while training goes on, in the order in which it was asked."""

import contextlib
import importlib
import os
import queue
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the command line starts sooner without it
    from concurrent.futures import Future

_tasks: "queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] | None" = None
_last: "Future[Any] | None" = None


def submit(work: Callable[[], Any]) -> "Future[Any]":
    """Has `work` done after all earlier work. The interpreter does not exit before that."""
    from concurrent.futures import Future

    global _tasks, _last
    _tasks, _last = _tasks or _start(), Future()
    _tasks.put((_last, work))
    return _last


def finish(timeout: float | None = None) -> None:
    """Waits for all work so far. Its errors stay with its futures."""
    if _last is not None:
        with contextlib.suppress(TimeoutError):
            _last.exception(timeout)


def _start() -> "queue.SimpleQueue[Any]":
    tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            _run(*tasks.get())

    threading.Thread(target=serve, name="kerasperf-writer", daemon=True).start()
    # Drivers resolve names in a thread pool. Pools close before `atexit`, in a hook that is added
    # on import, and a later hook runs earlier.
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(finish)  # type: ignore[attr-defined]
    return tasks


def _run(future: "Future[Any]", work: Callable[[], Any]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


def _forget() -> None:
    global _tasks, _last
    _tasks = _last = None


os.register_at_fork(after_in_child=_forget)  # a child has neither the thread nor its work
