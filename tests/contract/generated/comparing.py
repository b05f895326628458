"""Runs drawn scripts in a job and in stock Keras, and lists how the results differ."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from contract.generated.drawing import draw, job_of, rows_of
from jobs import finish, job_command, kill, start, variables_of

TOLERANCE = 1e-5
PROGRAM = Path(__file__).with_name("program.py")
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "2"}
SECONDS_A_SCRIPT = 120


def compare(seeds, engine=None):
    """The differences for each seed. All must have one backend and number of workers."""
    ((backend, workers),) = set(map(job_of, seeds))
    with tempfile.TemporaryDirectory() as name:
        folder, failures = Path(name), {}
        command = [sys.executable, PROGRAM, "stock", folder, *map(str, seeds)]
        stock = start(command, QUIET | variables_of(backend))
        try:
            left = list(seeds)
            while left:  # a script that fails ends its job, and the rest get another
                error = _run_job(left, workers, engine or backend, folder)
                left = [seed for seed in left if len(list(folder.glob(f"{seed}-[0-9]*"))) < workers]
                if left:
                    failures[left.pop(0)] = [f"the job failed: {error}"]
                elif error:
                    failures[seeds[-1]] = [f"the job failed at its end: {error}"]
            done = finish(stock, SECONDS_A_SCRIPT * len(seeds))
        finally:
            kill(stock)
        assert done.returncode == 0, f"Stock Keras failed:\n{done.stderr}"
        return {seed: failures.get(seed) or _read_and_compare(seed, folder) for seed in seeds}


def differences(script, stock, ranks):
    """A line for each result of a rank that is not that of stock Keras."""
    lines = []
    for rank, found in enumerate(ranks):
        if found["weights"] != ranks[0]["weights"]:
            lines.append(f"rank {rank}: its weights are not rank 0's, bit for bit")
        for part, values in _expected_of(script, stock, rank).items():
            for name in sorted({*values, *found[part]}):
                if difference := _difference(found[part].get(name), values.get(name)):
                    lines.append(f"rank {rank}: {part} {name} {difference}")
    return lines


def _expected_of(script, stock, rank):
    expected = dict(stock)
    if script.division == "hand":
        own = rows_of(script.test_sizes, rank)
        outputs = stock["predict"].items() if own else ()
        expected["predict"] = {name: [rows[row] for row in own] for name, rows in outputs}
    if script.callback_rank not in (None, rank):  # ReduceLROnPlateau logs it where it runs
        expected["history"] = {k: v for k, v in stock["history"].items() if k != "learning_rate"}
    return expected


def _difference(found, wanted):
    if found is None or wanted is None:
        return "is missing" if found is None else "is not in stock Keras's"
    if np.shape(found) != np.shape(wanted):
        return f"has the shape {np.shape(found)}, not {np.shape(wanted)}"
    gap = np.max(np.abs(np.subtract(found, wanted)) / np.maximum(np.abs(wanted), 1))
    if gap <= TOLERANCE:  # which NaN is not
        return None
    shown = f": {found}, not {wanted}" if np.size(found) <= 3 else ""
    return f"is off by {gap:.1e}{shown}"


def _run_job(seeds, workers, engine, folder):
    """Returns the end of its errors, if it fails."""
    job = start(job_command(PROGRAM, workers, engine, ["job", folder, *seeds]), QUIET)
    try:
        done = finish(job, SECONDS_A_SCRIPT * (len(seeds) + 1))
    except pytest.fail.Exception as error:
        return str(error)[-4000:]
    return done.stderr[-4000:] or f"exit code {done.returncode}" if done.returncode else ""


def _read_and_compare(seed, folder):
    script = draw(seed)
    stock, *ranks = (
        json.loads((folder / f"{seed}-{name}.json").read_text())
        for name in ("stock", *range(script.workers))
    )
    return differences(script, stock, ranks)
