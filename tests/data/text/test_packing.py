import types

import numpy as np
import pytest
from hypothesis import given, strategies as st

from kerasperf.data.text import ParallelCorpus, TextBatches
from kerasperf.data.text.batches import count_tokens


def of_lengths(lengths):
    return types.SimpleNamespace(lengths=np.array(lengths, "uint16"))


@given(
    lengths=st.lists(
        st.tuples(st.integers(3, 9), st.integers(3, 9)) | st.tuples(*[st.integers(3, 64)] * 2),
        min_size=1,
        max_size=120,
    ),
    amount=st.sampled_from([{"batch_tokens": 64}, {"batch_tokens": 500}, {"batch_size": 3}]),
    size=st.integers(1, 3),
    accumulation=st.integers(1, 2),
)
def test_an_epoch_has_each_pair_once_in_rows_that_hold_them(lengths, amount, size, accumulation):
    options = {"packing": True, "accumulation_steps": accumulation, "size": size, **amount}
    workers = [TextBatches(of_lengths(lengths), rank=rank, **options) for rank in range(size)]
    (steps,) = {worker.steps_per_epoch for worker in workers}
    used = []
    for step in range(steps, 2 * steps):
        planned = [worker._rows(step) for worker in workers]
        ((count, *padded),) = {shape for _, shape in planned}
        assert count == amount.get("batch_size") or count * max(padded) <= amount["batch_tokens"]
        for rows, _ in planned:
            assert len(rows) <= count
            assert all((np.array(lengths)[row].sum(axis=0) <= padded).all() for row in rows)
            used += [pair for row in rows for pair in row]
    assert sorted(used) == list(range(len(lengths)))


@pytest.mark.parametrize(("mean_log", "ratio_log"), [(2.8, 0.05), (3.2, -0.3)])
def test_under_three_percent_is_padding(mean_log, ratio_log):
    chance = np.random.default_rng(0)
    sources = chance.lognormal(mean_log, 0.4, 30_000)
    lengths = np.stack([sources, sources * chance.lognormal(ratio_log, 0.15, len(sources))], 1)
    batches = TextBatches(of_lengths(lengths.clip(3, 256)), batch_tokens=2048, packing=True)
    assert batches.padding_share < 0.03


def test_the_numbers_give_each_pair_back(tmp_path, pairs, write_pairs):
    corpus = ParallelCorpus(*write_pairs(tmp_path, pairs), vocabulary_size=200)
    batches = TextBatches(corpus, batch_tokens=512, packing=True)
    epoch = list(batches.dataset().take(batches.steps_per_epoch).as_numpy_iterator())
    decode, found = corpus.vocabulary.decode, []
    for inputs, labels in epoch:
        np.testing.assert_array_equal(labels, inputs[1])
        for source, target, in_source, in_target in zip(*inputs, strict=True):
            numbers = range(1, in_source.max() + 1)
            found += [
                (decode(source[in_source == n]), decode(target[in_target == n])) for n in numbers
            ]
    assert sorted(found) == sorted(pairs)
    real, computed, count = np.sum([count_tokens(batch) for batch in epoch], axis=0)
    assert (real, count) == (batches.real_tokens, len(pairs))
    assert batches.padding_share == pytest.approx(1 - real / computed)
