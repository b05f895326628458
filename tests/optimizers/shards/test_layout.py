"""Who updates what."""

import math

import numpy as np
from hypothesis import given, strategies as st

from kerasperf.optimizers.shards.layout import ROWS, VALUES, WHOLE, Layout

SHAPES = st.lists(st.lists(st.integers(0, 7), max_size=3).map(tuple), min_size=1, max_size=6)


@given(SHAPES, st.integers(2, 5), st.data())
def test_every_value_has_one_owner_and_comes_back_to_its_place(shapes, workers, data):
    grains = [data.draw(st.sampled_from([WHOLE, ROWS, VALUES])) for _ in shapes]
    rng, places = np.random.default_rng(0), range(len(shapes))
    tensors = {p: np.float32(rng.normal(size=shape)) for p, shape in enumerate(shapes)}
    sent = []
    for rank in range(workers):
        layout = Layout(shapes, grains, workers, rank)
        parts = layout.from_own_row(layout.by_worker(tensors, "float32")[rank], places)
        for place, part in parts.items():
            np.testing.assert_array_equal(part, layout.take(tensors[place], place))
            assert grains[place] != WHOLE or tuple(part.shape) == shapes[place]
            assert grains[place] != ROWS or tuple(part.shape[1:]) == shapes[place][1:]
            sent.append(np.ravel(part))
    for place, whole in layout.from_all(np.concatenate(sent), places).items():
        np.testing.assert_array_equal(whole, tensors[place], strict=True)


@given(SHAPES, st.integers(2, 5))
def test_values_that_may_be_cut_anywhere_are_shared_evenly(shapes, workers):
    loads = Layout(shapes, [VALUES] * len(shapes), workers, 0).loads(range(len(shapes)))
    assert max(loads) == math.ceil(sum(map(math.prod, shapes)) / workers)


def test_the_others_fill_up_around_a_large_tensor_that_stays_whole():
    layout = Layout([(100,), (60,)], [WHOLE, VALUES], 4, 0)
    assert layout.loads([0, 1]) == [100, 20, 20, 20]
