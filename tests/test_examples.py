"""Each script in examples/ runs, and learns its task."""

import importlib.util
import runpy
from pathlib import Path

import pytest
from jobs import engines, run_job

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("restored_process")]

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def test_the_stock_script():
    assert run("stock_script")["accuracy"] > 0.85  # a guess gets a third


@pytest.mark.skipif(not importlib.util.find_spec("keras_hub"), reason="needs keras-hub")
def test_fine_tuning():
    assert run("keras_hub_fine_tuning")["accuracy"] > 0.75  # a guess gets a third


def test_the_recommender():
    assert run("recommender")["explained"] > 0.6  # the mean explains nothing


def test_the_gan():
    found = run("gan")
    assert found["on_the_ring"] > 0.7
    assert found["by_direction"].min() > 60  # of 125, so it has not collapsed to a part of the ring


@pytest.mark.job
@pytest.mark.slow
@pytest.mark.parametrize("engine", engines("tensorflow"))
@pytest.mark.parametrize(
    ("name", "words"),
    [("stock_script", "pictures: "), ("recommender", "explained: "), ("gan", "ring: ")],
)
def test_on_two_workers(name, words, engine):
    done = run_job(EXAMPLES / f"{name}.py", 2, engine)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.partition(words)[2].partition("%")[0]) > 55
