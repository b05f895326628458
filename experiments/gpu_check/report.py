"""The JSON file, which is written again after each result, and the table."""

import dataclasses
import importlib.metadata
import json
import math
import platform
import time
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import presenting

from gpu_check.card import Card
from gpu_check.case import OURS, PATHS, Case, Result
from gpu_check.scheduling import Outcome, Task
from kerasperf.runtime import cores, devices, files
from kerasperf.runtime.version import VERSION

CONTRACT, JUNIT = "contract", "junit.xml"
TOY_NOTE = (
    "No GPU: the models are toys on the CPU, and the figures say nothing of speed. "
    "Only PyTorch's wave2letter_plus in float32 is compiled by Inductor; aot_eager has the rest."
)
_PACKAGES = ("keras", "jax", "jaxlib", "torch", "triton", "numpy")
_PENDING = Outcome("unfinished", "No result yet.")
Entry = dict[str, object]


class Report:
    """Until a part has an outcome, it is in the file as unfinished."""

    def __init__(
        self, path: Path, card: Card | None, at_once: int, contract: bool, cases: Sequence[Case]
    ) -> None:
        self._path, self._cases, self._started = path, cases, time.monotonic()
        self._setting = {
            "toy": card is None,
            "note": None if card else TOY_NOTE,
            "card": card and dataclasses.asdict(card),
            "host": {"cpu": devices.describe_cpu().name, "cores": cores.usable_cores()},
            "versions": _versions(),
            "date": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "jobs": at_once,
        }
        names = [CONTRACT] * contract + [case.name for case in cases]
        self._outcomes = dict.fromkeys(names, _PENDING)
        self._results: dict[Case, Result] = {}
        self._tests: Entry = {}
        self._write()

    @property
    def passed(self) -> bool:
        return all(outcome.status == "passed" for outcome in self._outcomes.values())

    def add(self, task: Task, outcome: Outcome) -> None:
        case = next((case for case in self._cases if case.name == task.name), None)
        if case and outcome.folder and outcome.status == "passed":
            self._results[case] = Result.read(outcome.folder)
            if fault := self._fault(case):
                outcome = dataclasses.replace(outcome, status="failed", error=fault)
        elif outcome.folder and (outcome.folder / JUNIT).exists():
            self._tests = _count_tests(outcome.folder / JUNIT)
        self._outcomes[task.name] = outcome
        self._write()
        print(f"{time.monotonic() - self._started:4.0f} s  {task.name}: {outcome.status}")

    def show(self) -> None:
        for name, outcome in self._outcomes.items():
            if outcome.error:
                print(f"\n{name}: {outcome.error[:100]}{outcome.error[100:][-500:]}")
        if self._tests:
            print(f"\nContract suite: {self._tests}")
        columns = {name: name for name in ("model", "precision", "peer", "status")}
        columns |= {"samples_per_second": "samples/s", "kerasperf_is": "ours is"}
        columns |= {"gpu_paths_is": "with the paths"}
        columns |= {"skipped_updates": "skipped"}
        entries = map(self._entry, self._cases)
        if rows := [{shown: one.get(key) for key, shown in columns.items()} for one in entries]:
            presenting.table(
                "Training steps",
                rows,
                {"samples/s": ",.0f", "ours is": ".2f", "with the paths": ".2f"},
            )
            bars = [{**row, "workload": f"{row['model']}, {row['precision']}"} for row in rows]
            presenting.plot("Training steps", bars, "workload", "samples/s", series="peer")

    def _fault(self, case: Case) -> str | None:
        """Why a timing that ran to its end means nothing."""
        result = self._results[case]
        timing = result.timing
        sizes = {c.name: r.parameters for c, r in self._results.items() if c.model == case.model}
        if not math.isfinite(result.loss):
            return "The loss is not finite."
        if timing.compilations_while_timed:
            return "It compiled during the timed steps."
        if timing.skipped_updates == case.steps.rounds * case.steps.per_round:
            return "Every timed update was skipped."
        if result.parameters != next(iter(sizes.values())):
            return f"The peers' models differ. Their parameters: {sizes}."
        return None

    def _entry(self, case: Case) -> Entry:
        trial, outcome = case.trial, self._outcomes[case.name]
        entry: Entry = {"model": case.model, "precision": case.precision, "peer": case.peer}
        entry |= {"workload": trial.model, "batch_size": trial.batch_size, "size": trial.size}
        entry |= {
            "gpu_paths": trial.gpu_paths,
            "compiler": case.compiler,
            "steps": dataclasses.asdict(case.steps),
        }
        entry |= _fields_of(outcome)
        if result := self._results.get(case):
            fields = dataclasses.asdict(result)
            entry |= fields.pop("timing") | fields
            entry["loss"] = result.loss if math.isfinite(result.loss) else None
        if result and outcome.status == "passed":
            entry["samples_per_second"] = trial.batch_size / result.step_seconds
            for peer in {OURS, PATHS} - {case.peer}:
                ours = dataclasses.replace(case, peer=peer)
                if self._outcomes.get(ours.name, _PENDING).status == "passed":
                    entry[f"{peer}_is"] = result.step_seconds / self._results[ours].step_seconds
        return entry

    def _write(self) -> None:
        contract = self._outcomes.get(CONTRACT)
        content = {
            "passed": self.passed,
            "seconds": round(time.monotonic() - self._started, 1),
            **self._setting,
            "contract": contract and _fields_of(contract) | self._tests,
            "cases": [self._entry(case) for case in self._cases],
        }
        with files.written_whole(self._path) as partial:
            partial.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n")


def _fields_of(outcome: Outcome) -> Entry:
    return {
        "status": outcome.status,
        "error": outcome.error,
        "seconds": round(outcome.seconds, 1),
        "attempts": outcome.attempts,
    }


def _count_tests(junit: Path) -> Entry:
    try:
        tests = list(ElementTree.parse(junit).iter("testcase"))
    except ElementTree.ParseError:  # pytest was killed as it wrote
        return {}
    failed = [test for test in tests if {"failure", "error"} & {part.tag for part in test}]
    return {
        "tests": len(tests),
        "skipped": sum(test.find("skipped") is not None for test in tests),
        "failed": [f"{test.get('classname')}::{test.get('name')}" for test in failed],
    }


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version(), "kerasperf": VERSION}
    versions |= dict.fromkeys(_PACKAGES)
    for package in importlib.metadata.distributions():  # in the order of `sys.path`
        name = (package.name or "").lower().replace("_", "-")
        if name in _PACKAGES or name.startswith(("nvidia-cudnn", "nvidia-cuda-runtime")):
            versions[name] = versions.get(name) or package.version
    return versions
