"""A part of a step whose shapes the host chooses as the step runs."""

import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import keras

from kerasperf.backend.interface.tensors import Variable
from kerasperf.backend.jax import staging
from kerasperf.backend.jax.staging import Runner, Tree


def restaged(
    action: Callable[[Hashable, Tree], None],
    choose: Callable[[Tree], tuple[Hashable, Tree]],
    tensors: Tree,
    variables: Sequence[Variable],
) -> None:
    """Runs `action(*choose(tensors))`, with `choose` on real arrays in every step.

    The action is traced and compiled for each key that `choose` returns. It may use only the
    tensors that it is given, and these variables.
    """
    values = [variable.value for variable in variables]
    if not staging.is_traced((values, tensors)):
        action(*choose(tensors))
        return
    leaves, structure = jax.tree.flatten(tensors)

    def results(key: Hashable, state: list[jax.Array], chosen: Tree) -> list[jax.Array]:
        with keras.StatelessScope(list(zip(variables, state, strict=True))):
            action(key, chosen)
            return [variable.value for variable in variables]

    @functools.cache
    def program(key: Hashable) -> Callable[..., list[jax.Array]]:
        return staging.staged(functools.partial(results, key), donates_first=True)

    def operation(spare: Sequence[bool]) -> Runner:
        def run(*operands: jax.Array) -> list[jax.Array]:
            own = zip(operands[: len(variables)], spare, strict=False)
            state = [value if is_spare else jnp.copy(value) for value, is_spare in own]
            key, chosen = choose(structure.unflatten(operands[len(variables) :]))
            return program(key)(state, chosen)

        return run

    after = staging.record(operation, [*staging.distinct(values), *leaves], values)
    for variable, value in zip(variables, after, strict=True):
        variable.assign(value)
