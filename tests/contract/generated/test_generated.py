"""Scripts drawn from seeds end in a job as they do in one process of stock Keras.

experiments/generated_scripts.py runs many more, or one again.
"""

import copy
import functools

import pytest
from contract.generated import comparing, drawing
from jobs import chosen, needs

SEEDS = [seed for seed in range(38) if drawing.job_of(seed) in drawing.JOBS[:2]]
USUAL = [2, 3, 7, 9, 11, 12, 16, 23, 28, 29, 30, 33]  # they too cover every choice


@pytest.fixture(scope="module")
def differences_in(request):
    seeds = [p["seed"] for p in chosen(request, test_a_job_ends_as_one_process_does)]
    return functools.cache(
        lambda job: comparing.compare([seed for seed in seeds if drawing.job_of(seed) == job])
    )


def case(seed):
    marks = [needs(drawing.job_of(seed)[0]), *[pytest.mark.slow] * (seed not in USUAL)]
    return pytest.param(seed, marks=marks)


@pytest.mark.job
@pytest.mark.parametrize("seed", [case(seed) for seed in SEEDS])
def test_a_job_ends_as_one_process_does(differences_in, seed):
    lines = differences_in(drawing.job_of(seed))[seed]
    assert not lines, "\n".join([str(drawing.draw(seed)), *lines])


def test_the_seeds_cover_every_choice():
    def choices(seeds):
        found = set()
        for script in map(drawing.draw, seeds):
            for part in (script, *script.outputs):
                for name, value in vars(part).items():
                    values = value if isinstance(value, tuple) else [value]
                    if name.endswith("sizes"):
                        values = [0 in value]
                    found |= {(name, one) for one in values if name not in ("seed", "outputs")}
        return found

    assert len(SEEDS) == 30
    assert choices(seed for seed in range(1000) if drawing.job_of(seed)[1] == 2) == choices(SEEDS)
    assert set(USUAL) <= set(SEEDS) and choices(USUAL) == choices(SEEDS)


@pytest.mark.parametrize("part", ["weights", "history", "evaluate", "predict"])
@pytest.mark.parametrize("wrong", [[0.50003], [float("nan")], [0.5, 0.5], None])
def test_a_planted_difference_is_found(part, wrong):
    script = next(s for s in map(drawing.draw, SEEDS) if s.division == "shard")
    stock = {name: {"0": [0.5]} for name in ("weights", "history", "evaluate", "predict")}
    ranks = [copy.deepcopy(stock) for _ in range(script.workers)]
    assert not comparing.differences(script, stock, ranks)
    ranks[1][part]["0"] = wrong
    assert f"rank 1: {part} 0" in comparing.differences(script, stock, ranks)[-1]
