"""Makes each loss that a step computes count as it would in the whole batch.

A loss is a mean over something: examples, unmasked tokens, sample weights. Parts of a batch must
count by their amount of that, and each loss of a model may have its own. There are three ways:

| The step has | Then |
|---|---|
| One such loss and nothing else | Its amount is the weight of the part's gradients |
| Several, on many workers | The amounts are summed in the forward pass, and scale each gradient |
| Several, with accumulation | Later amounts are unknown, so each gets its own pass and sums |
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras
from keras import ops

from kerasperf import backend
from kerasperf.backend import internals
from kerasperf.backend.adapter import is_stock, replaced
from kerasperf.backend.interface.reductions import Reduction
from kerasperf.backend.interface.tensors import Tensor
from kerasperf.distribute import job
from kerasperf.optimizers.batch.layers import synchronized_norms
from kerasperf.optimizers.batch.part import Part, joined, totals, worker


@dataclasses.dataclass(frozen=True)
class Term:
    """One call of a loss that is no mean over examples.

    Attributes:
        value: What it came to on this part.
        amount: What it is a mean over, or None if it is a sum.
        place: Its loss's, among those that the model was compiled with.
        is_added: Whether a layer has given it to `add_loss`.
    """

    loss: keras.losses.Loss | None
    value: Tensor
    amount: Tensor | None
    place: int | None = None
    is_added: bool = False


class Terms:
    """Watches the losses in one pass over a part.

    Args:
        micro_batches: How many of each worker make one update.
        passes: How many passes over this part have gone before.

    Attributes:
        shares: m and w, where the update is Σ m·gradient / Σ w over all parts.
        partial: The terms whose values are still those of this part, not of the job's batch.
        groups: The w of each group of terms that needs a pass of its own.
        weighed: All the terms so far.
        is_probing: Whether code is being traced only to be read.
        mixes_rows: Whether a loss has been met that is no sum or mean over the examples.
        of_step: What the whole loss counts by, if the step has reduced it by its own code.
    """

    def __init__(self, model: keras.Model, part: Part, micro_batches: int, passes: int = 0) -> None:
        self._model, self._part, self._passes = model, part, passes
        self._micro_batches, self._parts = micro_batches, job.workers() * micro_batches
        self.is_watching = self._parts > 1
        self._compiled_calls = 0
        self._place: int | None = None  # of the running call's loss
        self._held: list[object] = []  # so that their `id`s stay theirs
        self.shares: tuple[Tensor, Tensor] = (part.examples, part.examples)
        self.partial: list[Term] = []
        self.groups: dict[Hashable, Tensor] = {}
        self.weighed: list[Term] = []
        self.is_probing = self.mixes_rows = False
        self.of_step: Term | None = None

    def objects_weighed(self) -> int:
        """How many of the terms so far a `keras.losses.Loss` has made."""
        return sum(term.loss is not None for term in self.weighed)

    @contextlib.contextmanager
    def probing(self) -> Iterator[None]:
        with self.paused(), replaced(self, is_probing=True):
            yield

    def weigh_step(self, kind: Reduction, amount: Tensor | None) -> None:
        """For a step whose whole loss is of that kind. Nothing in it is then weighed by itself."""
        if kind in (Reduction.SUM, Reduction.RATIO):
            self.of_step = Term(None, None, None if amount is None else ops.stop_gradient(amount))
            self.shares, self.is_watching = self._shares_of(self.of_step), False

    def _shares_of(self, term: Term) -> tuple[Tensor, Tensor]:
        amount = self._part.counted(_float(1 if term.amount is None else term.amount))
        return amount, _float(1 / self._parts) if term.amount is None else amount

    def weigh_own(
        self, value: Tensor, kind: Reduction, amount: Tensor | None, *, is_added: bool
    ) -> Tensor:
        """For a loss that the user's code has reduced in that way, or that Keras will sum."""
        self.mixes_rows |= kind is Reduction.OTHER
        if kind not in (Reduction.SUM, Reduction.RATIO):
            return value
        self._place, amount = None, None if amount is None else ops.stop_gradient(amount)
        return self._weighed(Term(None, ops.sum(value), amount, is_added=is_added), ())

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """For a loss that is called by another, or by a metric."""
        return replaced(self, is_watching=False)

    def watch(
        self,
        call: Callable[..., Tensor],
        loss: keras.losses.Loss,
        y_true: Any,
        y_pred: Any,
        sample_weight: Tensor | None = None,
    ) -> Tensor:
        """`call(loss, ...)`, with the gradient that it needs as a part of the whole batch's."""
        if not self.is_watching:
            return call(loss, y_true, y_pred, sample_weight)
        seen: list[tuple[Any, Any, Tensor]] = []

        def noted(y: Any, predicted: Any, inner: Callable[..., Tensor] = loss.call) -> Tensor:
            seen.append((y, predicted, inner(y, predicted)))
            return seen[-1][2]

        with self.paused():
            with replaced(loss, call=noted):
                value = call(loss, y_true, y_pred, sample_weight)
            compiled, self._place = internals.compiled_losses(self._model), None
            if any(loss is one.loss for one in compiled):
                self._place = self._compiled_calls % len(compiled)
                self._compiled_calls += 1
            elif len(value.shape):
                return value  # whoever called it reduces it
            y, predicted, values = seen[0]
            masks = [m for m in map(internals.mask_of, (y_pred, values)) if m is not None]
            if hasattr(loss, "batch_weight"):
                return self._weighed(Term(loss, value, _float(loss.batch_weight(y_true))), ())
            if len(getattr(values, "shape", ())):
                return self._of_elements(loss, value, masks, sample_weight)
            kind, amount = backend.tensors.reduction_of(loss.call, y, predicted)
            if kind is Reduction.OTHER or sample_weight is not None:
                self.weighed.append(Term(loss, value, None))
                self.mixes_rows = True
                others = y, sample_weight, internals.mask_of(y_pred)
                return self._of_whole_batch(functools.partial(call, loss), value, predicted, others)
        return value if kind is Reduction.MEAN else self._weighed(Term(loss, value, amount), ())

    def _of_elements(
        self, loss: keras.losses.Loss, value: Tensor, masks: list[Tensor], sample_weight: Any
    ) -> Tensor:
        """For a loss that Keras has reduced."""
        if loss.reduction in ("sum", "none", None):
            return self._weighed(Term(loss, value, None), ())
        is_weighted = loss.reduction == "mean_with_sample_weight" and sample_weight is not None
        factors = [*masks, *([sample_weight] if is_weighted else [])]
        if not factors:
            return value
        product = 1.0
        for factor in factors:  # some have an axis of 1 at the end, and some lack the time axis
            product *= ops.reshape(_float(factor), [ops.shape(factor)[0], -1])
        self._held.append(factors)
        return self._weighed(Term(loss, value, ops.sum(product)), tuple(map(id, factors)))

    def _weighed(self, term: Term, made_from: Hashable) -> Tensor:
        """Terms with one `made_from`, unless that is empty, have the same amount."""
        part, value = self._part, term.value
        self.weighed.append(term := dataclasses.replace(term, place=self._place))
        amount, weight = self._shares_of(term)
        is_compiled = term.place is not None
        is_only_logged = part.phase == "test" and (is_compiled or term.is_added)
        if self._is_stock() and (is_only_logged or (is_compiled and self._is_lone(term))):
            self.shares = amount, weight
            self.partial.append(term)
            return value
        if self._micro_batches > 1 and backend.tensors.belongs_to(amount, part.examples):
            key = "sum" if term.amount is None else made_from or len(self.groups)
            self.groups.setdefault(key, weight)
            self.partial.append(term)
            is_its_pass = list(self.groups).index(key) + 1 == self._passes
            return _with_gradient(
                value, value, ops.divide_no_nan(amount, part.examples) * is_its_pass
            )
        if job.workers() == 1:
            return value
        own = part.counted(amount * ops.stop_gradient(_float(ops.sum(value))))
        examples, total, amounts = totals([part.examples, own, amount], part.next_name())
        amounts = _float(1) if term.amount is None else amounts
        factor = ops.divide_no_nan(amount * examples, amounts * part.examples)
        return _with_gradient(ops.divide_no_nan(total, amounts), ops.sum(value), factor)

    def _of_whole_batch(
        self, loss: Callable[..., Tensor], value: Tensor, predicted: Any, others: Any
    ) -> Tensor:
        """For a loss that is no sum or mean of the examples' losses, such as Dice."""
        if job.workers() == 1:
            return value
        part, name = self._part, self._part.next_name()

        def of_rows(predicted: Any, others: Any) -> Tensor:
            y, sample_weight, mask = others
            if mask is not None:
                internals.set_mask(predicted, mask)
            return loss(y, predicted, sample_weight)

        whole, gradients = backend.tensors.of_joined_rows(
            of_rows,
            predicted,
            others,
            functools.partial(joined, name),
            rank=worker,
            counts=not part.is_filler,
        )
        pairs = zip(keras.tree.flatten(predicted), keras.tree.flatten(gradients), strict=True)
        tangent = sum(ops.sum(p * ops.stop_gradient(gradient)) for p, gradient in pairs)
        (examples,) = totals([part.examples], part.next_name())
        return _with_gradient(whole, tangent, ops.divide_no_nan(examples, part.examples))

    def _is_stock(self) -> bool:
        return is_stock(self._model, f"{self._part.phase}_step") and is_stock(
            self._model, "compute_loss"
        )

    def _is_lone(self, term: Term) -> bool:
        """Whether nothing else in the loss needs another weight. A regularizer takes any mean's."""
        model = self._model
        if len(internals.compiled_losses(model)) != 1 or synchronized_norms(model):
            return False
        regularized = [w for w in model.trainable_weights if w.regularizer is not None]
        return len(model.losses) <= (0 if term.amount is None else len(regularized))


def _float(value: Any) -> Tensor:
    return ops.cast(value, "float32")


def _with_gradient(value: Tensor, source: Tensor, factor: Tensor) -> Tensor:
    """`value`, with `factor` times the gradient of `source`."""
    change = (source - ops.stop_gradient(source)) * ops.cast(
        ops.stop_gradient(factor), source.dtype
    )
    return ops.cast(ops.stop_gradient(value), source.dtype) + change
