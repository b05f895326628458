"""Lets an optimizer update other variables in the place of the weights that it was built for."""

import contextlib
from collections.abc import Iterator, Sequence

from keras.optimizers import Optimizer

from kerasperf.backend.adapter import replaced
from kerasperf.backend.interface.tensors import Variable
from kerasperf.distribute.replicas import spec_of
from kerasperf.optimizers import internals
from kerasperf.optimizers.forwarding import Forwarding
from kerasperf.optimizers.held import optimizers_in
from kerasperf.optimizers.saving.internals import trained_by
from kerasperf.runtime.precision import NARROW


def layers_of_optimizer(optimizer: Optimizer) -> list[Optimizer]:
    """It and every optimizer within it, under any name, but for our wrappers."""
    found: dict[int, Optimizer] = {}
    waiting = [optimizer]
    while waiting:
        if id(one := waiting.pop()) not in found:
            found[id(one)] = one
            waiting += optimizers_in(vars(one), inner=False)
    return [one for one in found.values() if not isinstance(one, Forwarding)]


def constrained_late(optimizer: Optimizer) -> list[Variable]:
    """The weights whose constraint must wait for its EMA. A master's never does."""
    weights = trained_by(optimizer) if optimizer.use_ema else []
    return [w for w in weights if w.constraint is not None and spec_of(w)[1] not in NARROW]


@contextlib.contextmanager
def standing_in(optimizer: Optimizer, pairs: Sequence[tuple[Variable, Variable]]) -> Iterator[None]:
    """Within this it takes the first of each pair for the second, and leaves its EMA alone.

    Keras averages a weight before it constrains it, so that is then left for `move_averages` too.
    """
    optimizers = layers_of_optimizer(optimizer)
    with contextlib.ExitStack() as stack:
        stack.enter_context(internals.taken_for(optimizers, pairs))
        for one in optimizers:
            for weight in constrained_late(one):
                stack.enter_context(internals.unconstrained(weight))
            stack.enter_context(replaced(one, use_ema=False))
        yield
