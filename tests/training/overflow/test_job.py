"""All workers repair alike, whichever of them has the batch that overflows."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
from jobs import run_job
from toy import data, fit
from training.overflow.faults import energy_model

pytestmark = [pytest.mark.job, pytest.mark.backends]


def test_a_job_follows_one_process_in_float32(tmp_path):
    script = Path(__file__).with_name("job_script.py")
    done = run_job(script, 2, keras.config.backend(), [tmp_path])
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert first["promoted"] == ["energy"]
    assert (done.stdout + done.stderr).count("moved `energy` to float32") == 1

    (x0, y0), (x1, y1) = data(32, seed=0), data(32, seed=1)
    x, y = (
        np.stack([a.reshape(4, 8, -1), b.reshape(4, 8, -1)], 1).reshape(64, -1)
        for a, b in [(x0, x1 * 1e3), (y0, y1)]
    )
    model = energy_model()
    model.compile(keras.optimizers.SGD(0.01), "mse", metrics=["mae"])
    for name, expected in fit(model, x, y, batch_size=16).history.items():
        assert first["repaired"][name] == pytest.approx(expected, rel=5e-3)
    for found, wanted in zip(first["weights"], model.get_weights(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-3)

    assert np.isfinite(list(first["one bad batch"].values())).all()
    assert "The input is NaN in row 2 of batch 3 on rank 1" in first["error"]
