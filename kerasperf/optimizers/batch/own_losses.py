"""Weighs the losses that a user's code reduces itself: in `add_loss`, `compute_loss` or a step.

Such a loss may be a sum over the batch, or a mean over unmasked positions. To tell, the method that
made it is traced once more, for a batch of unknown size.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from kerasperf import backend
from kerasperf.backend import internals
from kerasperf.backend.adapter import is_stock, replaced
from kerasperf.backend.interface.reductions import Reduction
from kerasperf.backend.interface.steps import Batch
from kerasperf.backend.interface.tensors import Tensor
from kerasperf.optimizers.batch.layers import with_moving_moments
from kerasperf.optimizers.batch.terms import Terms
from kerasperf.optimizers.held import optimizers_of

_KINDS = "_kerasperf_reductions"  # of a layer: what is known of its losses, by call and place
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@contextlib.contextmanager
def weighing_own_losses(model: keras.Model, terms: Terms) -> Iterator[None]:
    """Within this, they count as they would in the whole batch."""
    with contextlib.ExitStack() as stack:
        for layer in internals.layers_of(model) if terms.is_watching else ():
            if type(layer).call.__module__.split(".")[0] not in ("keras", "kerasperf"):
                call = functools.partial(_call, layer, layer.call, terms)
                stack.enter_context(replaced(layer, call=functools.wraps(layer.call)(call)))
        if terms.is_watching and not is_stock(model, "compute_loss"):
            compute = functools.partial(_compute_loss, model, model.compute_loss, terms)
            stack.enter_context(replaced(model, compute_loss=compute))
        yield


def weigh_own_step(model: keras.Model, terms: Terms, batch: Batch) -> None:
    """Gives the part the weight of the loss that a `train_step` of the user's own reduces itself.

    One that calls a `keras.losses.Loss` is left to `terms`, and one with two optimizers as it is.
    """

    def loss_of(batch: Batch) -> Tensor:
        with replaced(terms, watch=None):  # calling it ends the trace
            return backend.steps.differentiated_loss(model, batch)

    has_one = len(optimizers_of(model, inner=False)) == 1
    is_built = all(layer.built for layer in internals.layers_of(model)[1:])
    if terms.is_watching and has_one and is_built:
        terms.weigh_step(*_reduction(model, "train_step", loss_of, ((batch,), {}), terms))


def _is_weighing(terms: Terms) -> bool:
    return terms.is_watching and not backend.steps.is_rehearsing()


def _call(
    layer: keras.Layer, call: Callable[..., Any], terms: Terms, /, *given: Any, **named: Any
) -> Any:
    add, weighed_before, places = layer.add_loss, terms.objects_weighed(), itertools.count()

    def added(place: int, /, *arguments: Any, **options: Any) -> Tensor:
        losses: list[Tensor] = []
        with replaced(layer, add_loss=lambda loss: losses.extend(keras.tree.flatten(loss))):
            call(*arguments, **options)
        return ops.sum(losses[place])

    def weighed(loss: Tensor) -> Tensor:
        nonlocal weighed_before
        place, weighed_before, before = next(places), terms.objects_weighed(), weighed_before
        # One that came from a `keras.losses.Loss` has its weight already.
        if _is_weighing(terms) and weighed_before == before and ops.is_tensor(loss):
            found = _reduction(layer, place, functools.partial(added, place), (given, named), terms)
            return terms.weigh_own(loss, *found, is_added=True)
        return loss

    with replaced(layer, add_loss=lambda loss: add(keras.tree.map_structure(weighed, loss))):
        return call(*given, **named)


def _compute_loss(
    model: keras.Model, compute: Callable[..., Tensor], terms: Terms, /, *given: Any, **named: Any
) -> Tensor:
    loss = compute(*given, **named)
    if not _is_weighing(terms) or terms.weighed or not ops.is_tensor(loss):
        return loss
    found = _reduction(model, "compute_loss", compute, (given, named), terms)
    return terms.weigh_own(loss, *found, is_added=False)


def _reduction(
    layer: keras.Layer, key: object, make: Callable[..., Tensor], given: _Arguments, terms: Terms
) -> tuple[Reduction, Tensor | None]:
    """What `make(*given)` is. Running it again leaves no mark on variables or metrics."""
    leaves = keras.tree.flatten(given)
    places = [i for i, leaf in enumerate(leaves) if ops.is_tensor(leaf) and len(leaf.shape)]
    key = key, *(leaf for leaf in leaves if isinstance(leaf, bool))  # such as `training`
    known = vars(layer).setdefault(_KINDS, {})
    if not places or known.get(key, Reduction.RATIO) is not Reduction.RATIO:
        return known.get(key, Reduction.MEAN), None

    def function(tensors: list[Tensor], _: object) -> Tensor:
        filled = dict(enumerate(leaves)) | dict(zip(places, tensors, strict=True))
        arguments, options = keras.tree.pack_sequence_as(given, list(filled.values()))
        with (
            terms.probing(),
            backend.steps.traced_apart(_KINDS),
            backend.tensors.without_assigning(),
            with_moving_moments(layer),
        ):
            return make(*arguments, **options)

    tensors = [leaves[place] for place in places]
    known[key], amount = backend.tensors.reduction_of(function, tensors, (), trains=False)
    return known[key], amount
