"""Corrects the logged value of losses that are no mean over examples.

Keras logs the mean of the batches' losses by their examples. Here that has been done to the parts
of a batch, and should have been done to the whole.
"""

from collections.abc import Sequence

import keras
from keras import ops

from kerasperf import backend
from kerasperf.backend import internals
from kerasperf.backend.adapter import is_stock
from kerasperf.backend.interface.tensors import Tensor
from kerasperf.optimizers.batch.terms import Term
from kerasperf.training.logs.loss_weight import only_loss

Row = list[Tensor]  # examples, examples · value, amount · value, amount; each adds up over parts


class LossTable:
    """The compiled, added and computed losses among one step's `terms`. A row stands for each."""

    def __init__(self, model: keras.Model, terms: Sequence[Term]) -> None:
        self._model = model
        self._pairs: list[tuple[Term, internals.CompiledLoss]] = []
        left = [] if hasattr(only_loss(model), "batch_weight") else internals.compiled_losses(model)
        for term in terms:
            if term.place is not None and left:
                self._pairs.append((term, left[term.place]))
            elif is_stock(model, "compute_loss") if term.is_added else term.loss is None:
                self._pairs.append((term, internals.CompiledLoss(None, 1.0, None)))

    def __len__(self) -> int:
        return len(self._pairs)

    def trackers(self) -> list[keras.metrics.Mean]:
        """The metrics that they are logged in: the total's, and then those of single outputs."""
        own = [one.tracker for _, one in self._pairs if one.tracker is not None]
        return [internals.loss_tracker(self._model), *own] if self._pairs else []

    def of_part(self, examples: Tensor) -> list[Row]:
        rows = []
        for term, _ in self._pairs:
            value = ops.cast(ops.sum(backend.tensors.detached(term.value)), "float32")
            amount = ops.cast(1 if term.amount is None else term.amount, "float32")
            amount = backend.tensors.detached(amount)
            rows.append([examples, examples * value, amount * value, amount])
        return rows

    def of_whole(self, rows: Sequence[Row]) -> list[Row]:
        """The rows of several parts, as those of one batch."""
        whole = []
        for (term, _), (examples, _, total, amount) in zip(self._pairs, rows, strict=True):
            value = total if term.amount is None else ops.divide_no_nan(total, amount)
            whole.append([examples, examples * value, total, amount])
        return whole

    def corrections(self, rows: Sequence[Row]) -> list[Tensor]:
        """What to add to the total of each of the `trackers`, for parts that add up to `rows`."""
        changes = [whole[1] - row[1] for whole, row in zip(self.of_whole(rows), rows, strict=True)]
        pairs = [(one, change) for (_, one), change in zip(self._pairs, changes, strict=True)]
        own = [change for one, change in pairs if one.tracker is not None]
        return [sum(one.weight * change for one, change in pairs), *own] if pairs else []
