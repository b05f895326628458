"""The `kerasperf` command: picks the command, and turns errors into exit codes."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kerasperf.cli import commands, output, parsing
from kerasperf.runtime.errors import InputError, JobError, NonFiniteGradientsError, suggestion
from kerasperf.runtime.notices import printable
from kerasperf.runtime.version import VERSION

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
_HELP = ("--help", "-h", "-help", "--helpfull", "--helpshort")


class Command(NamedTuple):
    run: Callable[[commands.Call], int]
    usage: str
    purpose: str


COMMANDS = {
    "train": Command(
        commands.train, "--model=NAME [flags]", "Train a model on your data, save it, evaluate it."
    ),
    "benchmark": Command(
        commands.benchmark, "--model=NAME [flags]", "Time a model, on synthetic data or on yours."
    ),
    "evaluate": Command(commands.evaluate, "--results_dir=DIR [flags]", "Score a trained model."),
    "predict": Command(
        commands.predict, "--results_dir=DIR --input=PATH", "Print one line for each input."
    ),
    "launch": Command(
        commands.launch, "--workers=N [flags] script.py [ARGS]", "Run your script as a local job."
    ),
    "install-horovod": Command(
        commands.install_horovod, "[flags]", "Build Horovod against the installed TensorFlow."
    ),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command. Returns 0 when done, 1 on a failure and 2 on a bad flag or input."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")  # whatever the locale, no result is lost
    try:
        return _run(list(sys.argv[1:] if arguments is None else arguments))
    except (InputError, JobError, NonFiniteGradientsError) as error:
        print(f"kerasperf: error: {printable(str(error))}", file=sys.stderr, flush=True)
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except MemoryError:
        advice = "Lower --batch_size; --accumulation_steps can keep the update the same."
        print(f"kerasperf: error: out of memory. {advice}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        print("kerasperf: interrupted.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # such as `kerasperf predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED


def _run(arguments: list[str]) -> int:
    name, *typed = arguments or ["--help"]
    if name in ("--version", "help", *_HELP):
        print(f"kerasperf {VERSION}" if name == "--version" else _overview())
        return 0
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
    if rest and name != "launch":
        raise InputError(f"Unexpected argument {rest[0]!r}. Flags are written --name=value.")
    return command.run(commands.Call(name, flags, rest, typed))


def _overview() -> str:
    rows = output.table({f"  {name}": command.purpose for name, command in COMMANDS.items()})
    return (
        f"usage: kerasperf COMMAND [flags]\n\n{rows}\n\nkerasperf COMMAND --help lists its flags."
    )
