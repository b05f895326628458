"""Runs with random weights, for the tests of `export`."""

import dataclasses

import keras
import numpy as np

from kerasperf.analysis import record
from kerasperf.data.text import Vocabulary
from kerasperf.runs import presets
from kerasperf.tasks import task as tasks


def trained(model):
    """Moves every weight and statistic off its initial value."""
    weights, rng = model.get_weights(), np.random.default_rng(0)
    model.set_weights([w * rng.uniform(0.8, 1.2, w.shape) + 0.01 * (w.ndim == 1) for w in weights])
    return model


def store_run(folder, name, smaller=None, **settings):
    """Writes what `train` leaves of a run, and returns its settings and model.

    `smaller` makes a model to stand in for the named one, from the task's own.
    """
    config = presets.configure(name, results_dir=str(folder), **settings)
    task = tasks.create(config)
    folder.mkdir()
    if name == "transformer_tiny":
        Vocabulary.train([("a red dog", "ein roter Hund")], 30).save(folder / "vocabulary.model")
        task.restore(folder)
    keras.utils.set_random_seed(0)
    model = task.create_model()
    model = trained(smaller(model) if smaller else model)
    task.save(folder)
    model.save(folder / record.MODEL)
    summary = {"model": name, "config": dataclasses.asdict(config), "metrics": {}}
    record.write_json(folder / record.SUMMARY, summary)
    return config, model
