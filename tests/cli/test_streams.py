"""Commands whose standard output or error cannot be written."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.integration

TALKATIVE = """
import sys
from kerasperf.cli import commands, main
from kerasperf.runtime.notices import notice

def predict(call):
    for number in range(5000):
        notice(f"step {number}")
        print("a result", flush=number == 4000)
    return 0

commands.predict = predict
sys.exit(main.main(["predict"]))
"""


def run(redirection, *arguments):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize(
    ("redirection", "arguments", "cause"),
    [
        (">/dev/full", ["-m", "kerasperf", "--version"], "No space left on device"),
        (">/dev/full", ["-c", TALKATIVE], "No space left on device"),
        (">&-", ["-c", TALKATIVE], "Bad file descriptor"),
    ],
)
def test_results_that_cannot_be_written_are_one_error(redirection, arguments, cause):
    done = run(redirection, *arguments)
    said = [line for line in done.stderr.splitlines() if not line.startswith("kerasperf: step")]
    assert said == [f"kerasperf: error: Cannot write to standard output: {cause}."]
    assert done.returncode == 1


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_progress_that_cannot_be_written_stops_nothing(redirection):
    done = run(redirection, "-c", TALKATIVE)
    assert (done.returncode, done.stdout) == (0, "a result\n" * 5000)


def test_a_reader_that_leaves_early_gets_no_complaint():
    done = run("| true", "-c", TALKATIVE)
    assert all(line.startswith("kerasperf: step") for line in done.stderr.splitlines())
