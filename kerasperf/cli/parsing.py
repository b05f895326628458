"""Turns a command's arguments into the values that were given."""

from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from kerasperf.cli import flagfiles
from kerasperf.cli.flag_table import FLAGS, SWITCH
from kerasperf.runs.config import overlay
from kerasperf.runtime.errors import InputError, suggestion


def parse(command: str, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the given flags' values, and the other arguments.

    The command line wins over a flagfile wherever that stands, and a later line over an earlier.
    In `launch`, all from the first argument that is not a flag belongs to the script.
    """
    rest, others = list(arguments), []
    from_files: dict[str, Any] = {}
    given: dict[str, Any] = {}
    while rest:
        argument = rest.pop(0)
        if argument == "--":
            break
        if not argument.startswith("-") or argument == "-":
            others.append(argument)
            if command == "launch":
                break
            continue
        if (lines := flagfiles.read(argument, rest)) is not None:
            for line, where in lines:
                from_files = overlay(from_files, _value_of(line, command, f"{where}: "))
            continue
        name, has_value, _ = argument.lstrip("-").partition("=")
        takes_value = name in FLAGS and FLAGS[name].parser is not SWITCH
        if takes_value and not has_value and rest and not rest[0].startswith("--"):
            argument += f"={rest.pop(0)}"
        given.update(_value_of(argument, command, ""))
    return overlay(from_files, given), others + rest


def arguments_for(values: Mapping[str, Any]) -> list[str]:
    """The arguments that `parse` turns into `values`."""
    return [
        f"--{'' if value else 'no'}{name}"
        if FLAGS[name].parser is SWITCH
        else f"--{name}={'none' if value is None else value}"
        for name, value in values.items()
    ]


def _value_of(argument: str, command: str, where: str) -> dict[str, Any]:
    typed, has_value, text = argument.lstrip("-").partition("=")
    name = typed
    if typed not in FLAGS and not has_value and typed.removeprefix("no") in FLAGS:
        name = typed.removeprefix("no")
    if name not in FLAGS or (name != typed and FLAGS[name].parser is not SWITCH):
        own = [known for known, flag in FLAGS.items() if command in flag.commands]
        hint = suggestion(typed, [*own, "flagfile"], "--") or f" See `kerasperf {command} --help`."
        raise InputError(f"{where}There is no flag --{typed}.{hint}")
    flag = FLAGS[name]
    if command not in flag.commands:
        if where:  # one flagfile can serve several commands
            return {}
        raise InputError(f"--{name} is a flag of {', '.join(flag.commands)}, not of {command}.")

    values = flags.FlagValues()
    if flag.parser is SWITCH:
        flags.DEFINE_boolean(name, None, flag.help, values, module_name=__name__)
    elif not has_value:
        raise InputError(f"{where}--{name} needs a value. {flag.help}")
    else:
        flags.DEFINE(flag.parser, name, None, flag.help, values, module_name=__name__)
    try:
        values([command, f"--{typed}{has_value}{text}"])
    except flags.Error as error:
        expected = _EXPECTED.get(flag.parser.flag_type()) or str(
            error.__cause__ or error.__context__
        )
        raise InputError(f"{where}--{name}={text}: {expected}") from error
    return {name: values[name].value}


_EXPECTED = {
    "int": "it must be a whole number.",
    "float": "it must be a number.",
    "bool": "it must be true or false.",
}
