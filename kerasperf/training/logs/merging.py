"""Within the step: gives every worker's metrics the state that the whole batch would."""

from collections.abc import Callable, Mapping

import keras
from keras import ops

from kerasperf import backend
from kerasperf.backend.adapter import is_stock
from kerasperf.backend.interface.steps import Batch, Logs, Phase, is_filler
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.distribute import job
from kerasperf.optimizers.batch.part import totals
from kerasperf.optimizers.batch.step import running
from kerasperf.optimizers.binding import micro_batches_of
from kerasperf.training.logs.losses import LossTable
from kerasperf.training.logs.metrics import (
    Call,
    Source,
    Watch,
    adds_up,
    amount_of,
    as_tensor,
    metrics_of,
)

_REPORT = "kerasperf_report"  # in the logs, from within XLA to outside it
LATER = "kerasperf_later"  # in the logs, from the step to its hook


class Merging:
    """The wrappers of one phase's step. What the latest trace found holds for all traces.

    Attributes:
        calls: Those of metrics that the hook must make. Their tensors are in the logs.
        sources: The metric behind each entry of the logs that has one.
        losses: The compiled losses that are no mean over examples.
        is_traced: Whether these are known.
    """

    def __init__(self, model: keras.Model, phase: Phase) -> None:
        self._model, self._phase = model, phase
        self._means: list[tuple[keras.metrics.Metric, bool]] = []
        self._plain: dict[str, bool] = {}  # whether each entry with no source is a sum
        self._summed: list[Variable] = []
        self.calls: list[Call] = []
        self.sources: dict[str, Source] = {}
        self.losses = LossTable(model, [])
        self.is_traced = False

    def results(self, *, only_sums: bool = False) -> Logs:
        """The present value of each entry that has a source, or one that adds up."""
        sources = {k: one for k, one in self.sources.items() if not only_sums or adds_up(one[0])}
        metrics = {id(metric): metric for metric, _ in sources.values()}
        results = {key: metric.result() for key, metric in metrics.items()}
        return {
            key: as_tensor(results[id(metric)] if inner is None else results[id(metric)][inner])
            for key, (metric, inner) in sources.items()
        }

    def reported(self, run: Callable[[Batch], Logs], batch: Batch) -> Logs:
        """The inner wrapper, which may be compiled by XLA."""
        step = running()
        assert step is not None and step.terms is not None
        watch = Watch(step, accumulates=self._accumulates())
        with watch.watching():
            logs = flat(run(batch))
        self.calls, self.sources, self.is_traced = watch.calls, watch.sources_of(logs), True
        self._means = [(metric, amount is None) for metric, _, amount in watch.means]
        is_reported = is_stock(self._model, f"{self._phase}_step")
        self.losses = LossTable(self._model, step.terms.partial if is_reported else [])
        if step.needs_another_pass or (step.is_filler and job.workers() == 1):
            for variable, value, _ in watch.before.values():
                variable.assign(value)
        summed = [(v, old) for v, old, adds in watch.before.values() if adds and job.workers() > 1]
        # A trace that makes the metrics meets them in another order than a later trace does.
        places = [id(v) for metric in metrics_of(self._model) for v in metric.variables]
        summed.sort(key=lambda pair: [*places, id(pair[0])].index(id(pair[0])))
        self._summed = [variable for variable, _ in summed]
        plain = [key for key in sorted(logs) if key not in self.sources and job.workers() > 1]
        self._plain = {key: amount_of(key, step) is None for key in plain}
        report = {
            "plain": [_weighed(logs[key], amount_of(key, step)) for key in plain],
            "shares": [_share(variable, old, step.is_filler) for variable, old in summed],
            "bases": [old for _, old in summed] * job.is_virtual(),
            "means": [_weighed(value, amount) for _, value, amount in watch.means],
            "losses": self.losses.of_part(step.examples),
            "tensors": watch.tensors,
        }
        return {**logs, _REPORT: report}

    def merged(self, run: Callable[[Batch], Logs], batch: Batch) -> Logs:
        """The outer wrapper, which has the collective."""
        logs = dict(run(batch))
        report = logs.pop(_REPORT)
        shares = report["shares"]
        counted = [report["plain"], report["means"], report["losses"]]
        if is_filler(batch):
            counted = keras.tree.map_structure(ops.zeros_like, counted)
        name = f"{self._phase}.metrics"
        sums = totals(keras.tree.flatten([shares, counted]), name, is_awaited=False)
        shares, (plain, means, losses) = keras.tree.pack_sequence_as([shares, counted], sums)
        shares = list(map(ops.add, report["bases"], shares)) or shares
        for variable, total in zip(self._summed, shares, strict=True):
            variable.assign(total)
        for (metric, is_sum), (total, amount) in zip(self._means, means, strict=True):
            keras.metrics.Mean.update_state(
                metric, total if is_sum else ops.divide_no_nan(total, amount)
            )
        for tracker, change in zip(
            self.losses.trackers(), self.losses.corrections(losses), strict=True
        ):
            tracker.total.assign_add(ops.cast(change, tracker.total.dtype))
        for (key, is_sum), (total, amount) in zip(self._plain.items(), plain, strict=True):
            logs[key] = total if is_sum else ops.divide_no_nan(total, amount)
        logs.update(self.results(only_sums=bool(self.calls)))
        if self.calls or (losses and self._accumulates()):
            logs[LATER] = {"tensors": report["tensors"], "losses": losses}
        return logs

    def _accumulates(self) -> bool:
        return micro_batches_of(self._model, self._phase) > 1


def flat(logs: Mapping[str, Tensor]) -> Logs:
    """Without the dicts that a metric may give."""
    entries = {}
    for key, value in logs.items():
        entries.update(flat(value) if isinstance(value, Mapping) else {key: value})
    return entries


def _share(variable: Variable, before: Tensor, is_filler: bool) -> Tensor:
    """What the step has added. Rank 0 gives all, so the workers agree whatever each began with.

    Virtual workers share one trace, so there the earlier value is added to the sum.
    """
    after = before if is_filler else backend.tensors.value_of(variable)
    return after - before if job.rank() or job.is_virtual() else after


def _weighed(value: Tensor, amount: Tensor | None) -> list[Tensor]:
    amount = ops.cast(1 if amount is None else amount, "float32")
    return [ops.cast(value, "float32") * amount, amount]
