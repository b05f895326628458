"""Takes the batches of a process's virtual workers from a pipeline that all processes have."""

import contextlib
from collections.abc import Callable
from typing import Any

from kerasperf.distribute import job
from kerasperf.distribute.sharding.tf_data import nodes
from kerasperf.distribute.sharding.tf_data.dividing import drawing_apart, part_at_source
from kerasperf.distribute.sharding.tf_data.nodes import FixedStepError, Node
from kerasperf.runtime.notices import notice

_DRAWS_IN_A_PASS = 2**32


def part(dataset: Node, workers: range, count: int, *, is_exact: bool) -> tuple[Node, range]:
    """The pipeline to read, and the workers that it has batches for.

    A step that draws from a stream of random numbers gives an element the same result only if it
    has seen all those before. So if `is_exact`, it runs on all of them, one at a time.
    """
    with contextlib.suppress(FixedStepError):
        if is_exact:
            dataset = nodes.rebuilt(dataset, _one_at_a_time, "in sequence")
        early = part_at_source(
            dataset, workers, count, _may_draw if is_exact else nodes.keeps_count
        )
        if early is not None:
            return early if is_exact else drawing_apart(early, job.rank()), workers
    return dataset, range(count)


def seeding_layers(dataset: Node) -> Callable[[int], None]:
    """Returns what gives the Keras layers in the pipeline the draws of a pass, by its number.

    Left alone, they would go on from wherever reading ahead had brought them.
    """
    functions = [one for node in nodes.walk(dataset) for one in nodes.functions_of(node).values()]
    states = [state for function in functions for state in nodes.seed_states_in(function)]

    def seed(number: int) -> None:
        for state in states:
            state.assign([state.numpy()[0], number * _DRAWS_IN_A_PASS])

    return seed


def _may_draw(function: Any) -> bool:
    kinds = nodes.is_random, nodes.seed_states_in, nodes.calls_python, nodes.keeps_count
    return any(is_of_kind(function) for is_of_kind in kinds)


def _one_at_a_time(node: Node) -> nodes.Changes | None:
    if nodes.generator_holder(node) or not any(map(_may_draw, nodes.functions_of(node).values())):
        return None
    if nodes.kind(node) == "Map":
        notice(
            "a map of the dataset draws random numbers or calls Python, so for the same bits "
            "each process runs it on all the data, on one thread. If the input is then slow, use "
            "tf.random.stateless_* there, or augment with layers in the model."
        )
    is_parallel = nodes.argument(node, "num_parallel_calls") is not None
    return {"num_parallel_calls": 1} if is_parallel else None
