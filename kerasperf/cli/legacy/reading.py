"""Reads an old script's command line against that script's table of flags."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from absl import flags

from kerasperf.cli import flagfiles
from kerasperf.cli.flag_table import FLAGS, SWITCH
from kerasperf.runtime.errors import InputError, suggestion

_LARGEST = 2**31 - 1


class _Amount(flags.FloatParser):
    def is_outside_bounds(self, value: float) -> bool:
        return not 0 <= value <= _LARGEST  # NaN too


ANY, AMOUNT = flags.ArgumentParser(), _Amount(0, _LARGEST)
COUNT, POSITIVE = flags.IntegerParser(0, _LARGEST), flags.IntegerParser(1, _LARGEST)


class Old(NamedTuple):
    """One flag of an old script.

    Attributes:
        parser: Turns its text into a value.
        default: The script's.
        to: The kerasperf flag that takes its value as it is.
        instead: For a flag without meaning here, what is done in its place.
        refusal: For a flag that cannot be honoured, why.
        fine: The values for which neither is said.
    """

    parser: Any
    default: Any = None
    to: str | None = None
    instead: str | None = None
    refusal: str | None = None
    fine: tuple[Any, ...] = (False,)


class Given(NamedTuple):
    """A flag's value, and the flag as it was typed."""

    value: Any
    typed: str


def read(
    arguments: Sequence[str], table: Mapping[str, Old], aliases: Mapping[str, str]
) -> dict[str, Given]:
    """The given flags, by their names in `table`. Of two that mean the same, the later counts."""
    known = {**{name: name for name in table}, **aliases}
    given, rest = {}, list(_with_flagfiles(arguments))
    while rest:
        word = rest.pop(0)
        if not word.startswith("-"):
            raise InputError(f"Unexpected argument {word!r}. A command comes before the flags.")
        typed, has_value, text = word.lstrip("-").partition("=")
        is_negated = typed not in known and not has_value and typed.startswith("no")
        name = known.get(typed[2:] if is_negated else typed)
        if name is None or (is_negated and table[name].parser is not SWITCH):
            raise InputError(_unknown(typed, known))
        parser = table[name].parser
        if is_negated:
            text = "false"
        elif not has_value and _is_value(rest[:1], parser):
            text = rest.pop(0)
            word += f"={text}"
        elif not has_value and parser is SWITCH:
            text = "true"
        elif not has_value:
            raise InputError(f"--{typed} needs a value.")
        given[name] = Given(_parse(parser, text, word), word)
    return given


def _with_flagfiles(arguments: Sequence[str]) -> Iterator[str]:
    """The lines of the flagfiles, and then the other arguments, which win over them."""
    others, rest = [], list(arguments)
    while rest:
        word = rest.pop(0)
        if (lines := flagfiles.read(word, rest)) is None:
            others.append(word)
        yield from (line for line, _ in lines or ())
    yield from others


def _is_value(following: Sequence[str], parser: Any) -> bool:
    if parser is SWITCH:
        return any(word.lower() in ("true", "false") for word in following)
    return any(not word.startswith("--") for word in following)


def _parse(parser: Any, text: str, word: str) -> Any:
    try:
        return parser.parse(text)
    except ValueError as error:
        expected = "true or false" if parser is SWITCH else parser.syntactic_help
        raise InputError(f"{word}: {f'it must be {expected}.' if expected else error}") from error


def _unknown(typed: str, known: Mapping[str, str]) -> str:
    negated = FLAGS.get(typed.removeprefix("no"))
    if flag := FLAGS.get(typed) or (negated if negated and negated.parser is SWITCH else None):
        return f"--{typed} needs a command before the flags: kerasperf {flag.commands[0]} ..."
    return (
        f"--{typed} is not among the flags of NVIDIA's ResNet50 script and of tf_cnn_benchmarks "
        f"that kerasperf translates.{suggestion(typed, known, '--')}"
    )
