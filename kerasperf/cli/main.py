"""The `kerasperf` command: picks the command, and turns errors into exit codes."""

import importlib
import io
import sys
from collections.abc import Sequence
from typing import NamedTuple

from kerasperf.cli import commands, output, parsing, streams
from kerasperf.runtime.credentials import without_logins
from kerasperf.runtime.errors import (
    BAD_INPUT,
    FAILED,
    INTERRUPTED,
    InputError,
    JobError,
    NonFiniteGradientsError,
    NonFiniteOutputsError,
    suggestion,
)
from kerasperf.runtime.notices import printable
from kerasperf.runtime.version import VERSION

_HELP = ("--help", "-h", "-help", "--helpfull", "--helpshort")


class Command(NamedTuple):
    """`function` is "module.name" below `kerasperf.cli`, and is imported only to be run."""

    function: str
    usage: str
    purpose: str
    takes_arguments: bool = False


_MODEL, _STORED = "--model=NAME [flags]", "--results_dir=DIR [flags]"
COMMANDS = {
    "train": Command("commands.train", _MODEL, "Train a model on your data, save it, evaluate it."),
    "benchmark": Command(
        "benchmark_command.benchmark", _MODEL, "Time a model, on synthetic data or on yours."
    ),
    "evaluate": Command("commands.evaluate", _STORED, "Score a trained model."),
    "predict": Command(
        "commands.predict", "--results_dir=DIR --input=PATH", "Print one line for each input."
    ),
    "export": Command("export_command.export", _STORED, "Write a trained model for serving."),
    "tune": Command("tune_command.tune", _MODEL, "Search for faster settings; write a flagfile."),
    "compare": Command(
        "compare_command.compare",
        "A B [flags]",
        "Is B slower than A? Each is a folder of repeated runs, or a flagfile to run.",
        takes_arguments=True,
    ),
    "report": Command(
        "report_command.report",
        "RUN... [flags]",
        "Write one HTML page on runs, or on folders of runs.",
        takes_arguments=True,
    ),
    "doctor": Command("doctor_command.doctor", "", "Describe this machine, and what is wrong."),
    "launch": Command(
        "commands.launch",
        "--workers=N [flags] script.py [ARGS]",
        "Run your script as a local job.",
        takes_arguments=True,
    ),
    "install-horovod": Command(
        "commands.install_horovod", "[flags]", "Build Horovod against the installed TensorFlow."
    ),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command. Returns 0 when done, 1 on a failure and 2 on a bad flag or input."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")  # whatever the locale, no result is lost
    with streams.messages_if_possible():
        return _exit_code(list(sys.argv[1:] if arguments is None else arguments))


def _exit_code(arguments: list[str]) -> int:
    try:
        with streams.results_or_error():
            return _run(arguments)
    except (InputError, JobError, NonFiniteGradientsError, NonFiniteOutputsError) as error:
        message = printable(without_logins(str(error)))
        print(f"kerasperf: error: {message}", file=sys.stderr, flush=True)
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except MemoryError:
        advice = "Give --memory_budget a size below what is free, or lower the batch size."
        print(f"kerasperf: error: out of memory. {advice}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        print("kerasperf: interrupted.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # such as `kerasperf predict ... | head`
        return FAILED


def _run(arguments: list[str]) -> int:
    name, *typed = arguments or ["--help"]
    if name in ("--version", "help", *_HELP):
        print(f"kerasperf {VERSION}" if name == "--version" else _overview())
        return 0
    if name.startswith("-"):
        from kerasperf.cli.legacy import command as legacy_command

        return legacy_command.run(arguments)
    if name not in COMMANDS:
        raise InputError(
            f"The first argument must be a command: {', '.join(COMMANDS)}. "
            f"Received: {name!r}.{suggestion(name, COMMANDS)}"
        )
    command = COMMANDS[name]
    script = next((i for i, word in enumerate(typed) if not word.startswith("-")), len(typed))
    if set(_HELP) & set(typed[:script] if name == "launch" else typed):
        print(output.command_help(name, command.usage, command.purpose))
        return 0
    flags, rest = parsing.parse(name, typed)
    if rest and not command.takes_arguments:
        raise InputError(f"Unexpected argument {rest[0]!r}. Flags are written --name=value.")
    module, function = command.function.split(".")
    run = getattr(importlib.import_module(f"kerasperf.cli.{module}"), function)
    return run(commands.Call(name, flags, rest, typed))


def _overview() -> str:
    rows = output.table({f"  {name}": command.purpose for name, command in COMMANDS.items()})
    return (
        f"usage: kerasperf COMMAND [flags]\n\n{rows}\n\nkerasperf COMMAND --help lists its flags.\n"
        "With no command, the flags of NVIDIA's ResNet50 script and of tf_cnn_benchmarks are taken."
    )
