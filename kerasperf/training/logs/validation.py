"""Keeps a batch whose loss is not finite out of the validation that `fit` logs.

A sound validation pays nothing. One that ends in NaN is run again with each batch checked, and so
are all later ones. A generator cannot be read twice, so its batches are always checked. A call of
`evaluate` by the user still gives the NaN.
"""

from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasperf import backend
from kerasperf.backend.adapter import Adapter
from kerasperf.backend.epochs import is_validating
from kerasperf.backend.interface.steps import Batch, Logs
from kerasperf.runtime.notices import notice
from kerasperf.training.logs.spoiled import is_spoiled


def leave_out_of_validation(model: keras.Model) -> None:
    """Its hook must lie around that of the logs, which makes them the same on all workers."""
    validation, adapter = _Validation(model), Adapter.of(model)
    adapter.wrap("fit", _Validation, validation.fit)
    adapter.wrap("evaluate", _Validation, validation.evaluate)
    adapter.wrap("make_test_function", _Validation, validation.make)


class _Validation:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._has_failed = self._checks = self._has_left_out = False
        self._sound: Logs | None = None  # the logs of the last batch that has counted

    def fit(self, run: Callable[..., Any], *given: Any, **named: Any) -> Any:
        self._has_failed = False
        return run(*given, **named)

    def make(self, run: Callable[..., Any], *given: Any, **named: Any) -> Any:
        made = run(*given, **named)
        Adapter.of(self._model).add_hook(_Validation, self._call, "test")
        return made

    def evaluate(self, run: Callable[..., Any], *given: Any, **named: Any) -> Any:
        if not is_validating(named):
            return run(*given, **named)
        checks_at_once = self._has_failed or isinstance(named.get("x"), Iterator)
        first = None if checks_at_once else run(*given, **named)
        if first is not None and not is_spoiled(first, self._model, "test"):
            return first
        self._has_failed = self._checks = True
        self._sound, self._has_left_out = None, False
        try:
            logs = run(*given, **named)
        finally:
            self._checks = False
        # If no batch has counted, the metrics are 0, which would pass for the best of all.
        if self._sound is None and (self._has_left_out or first):
            return first or dict.fromkeys(logs, float("nan"))
        if self._has_left_out:
            notice(
                "the validation loss of some batches is not finite, so the logs leave them out. "
                "kp.find_overflow says why, for such a batch."
            )
        return logs

    def _call(self, run: Callable[[Iterator[Batch]], Logs], iterator: Iterator[Batch]) -> Logs:
        if not self._checks:
            return run(iterator)
        model, adapter = self._model, Adapter.of(self._model)
        if not (batches := backend.steps.take(model, iterator)):
            raise StopIteration
        for batch in batches:
            variables = model.metrics_variables
            before = list(map(backend.tensors.snapshot, adapter.read(variables)))
            if is_spoiled(logs := run(backend.steps.feed(model, [batch])), model, "test"):
                adapter.write(variables, before)
                self._has_left_out = True
            else:
                self._sound = logs
        return self._sound or logs
