"""Recomputing, on made-up traces. A value is known by the expression that made it."""

import collections

from hypothesis import given, strategies as st

from kerasperf.backend.dataflow import Dataflow, Node
from kerasperf.training.memory.blocks import blocks_in, recomputed


def step_of(layers):
    """Each layer is (bytes, how far back its second input lies, kind). Value 0 is the batch."""
    nodes, sizes = [], [0]

    def add(inputs, size, **options):
        nodes.append(Node(len(nodes), tuple(inputs), (len(sizes),), **options))
        sizes.append(size)
        return len(sizes) - 1

    for size, back, kind in layers:
        last = len(sizes) - 1
        add([last, max(last - back, 0)], size, is_pure=kind != "draw", is_view=kind == "view")
    gradient = len(sizes) - 1
    for forward in reversed(nodes[:]):
        gradient = add([gradient, *forward.inputs], sizes[forward.outputs[0]])
    return Dataflow(nodes, sizes, frozenset([gradient]))


def run(flow):
    """The result, and how often each operation has run."""
    values, runs = {0: "batch"}, collections.Counter()
    for node in flow.nodes:
        assert all(value in values for value in node.waits_for or ())
        runs[node.operation] += 1
        draw = 0 if node.is_pure else runs[node.operation]
        values[node.outputs[0]] = hash(
            (node.operation, draw, *map(values.__getitem__, node.inputs))
        )
    return [values[result] for result in flow.results], runs


_LAYER = st.tuples(
    st.integers(1, 1000), st.integers(0, 6), st.sampled_from(["plain"] * 4 + ["view", "draw"])
)


@given(st.lists(_LAYER, min_size=1, max_size=60), st.floats(0, 1))
def test_the_result_is_the_same_and_the_peak_no_higher(layers, share):
    flow = step_of(layers)
    lower = recomputed(flow, share * flow.peak)
    result, runs = run(lower)
    assert result == run(flow)[0]
    assert max(runs.values()) <= 2 or len({n.waits_for for n in lower.nodes}) > 2
    assert all(runs[node.operation] == 1 for node in flow.nodes if not node.is_pure)
    assert lower.peak <= flow.peak


def test_a_chain_comes_near_the_root_of_its_length_and_recomputes_only_what_it_must():
    flow = step_of([(100, 0, "plain")] * 200)
    assert flow.peak == 100 * 201
    assert recomputed(flow, flow.peak) is flow
    assert recomputed(flow, 0).peak <= 100 * 2 * 200**0.5
    three_quarters = recomputed(flow, 0.75 * flow.peak)
    assert three_quarters.peak <= 0.75 * flow.peak
    assert 50 <= len(three_quarters.nodes) - len(flow.nodes) <= 65
    assert 1 <= blocks_in(three_quarters) <= 12
