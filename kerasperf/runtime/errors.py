"""The errors that kerasperf raises, and helpers that word them."""

import difflib
import importlib
import numbers
from collections.abc import Iterable
from types import ModuleType

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130  # exit codes


class InputError(ValueError):
    """A bad argument, flag or file. The command line prints it alone and exits with 2."""


class JobError(RuntimeError):
    """The workers of a job cannot start or go on together."""


class StorageError(JobError):
    """A store cannot be reached. It is no `OSError`, so that no file is blamed for it."""


class NonFiniteGradientsError(FloatingPointError):
    """So many updates in a row were skipped that training cannot recover."""

    def because(self, cause: str) -> "NonFiniteGradientsError":
        """The same, with a known cause in the place of all but its first sentence."""
        fact = str(self).partition("`. ")[0]
        return type(self)(f"{fact}`. {cause} The weights are those of the last applied update.")


class NonFiniteOutputsError(FloatingPointError):
    """A model gives NaN or infinity, as one does whose training has diverged."""


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Returns " Did you mean X?" for the known word nearest to `word`, or ""."""
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {prefix}{by_lower[close[0]]}?" if close else ""


def check_choice(argument: str, value: object, allowed: Iterable[object]) -> None:
    """Raises `InputError` unless `value` is one of `allowed`."""
    allowed = list(allowed)
    if value not in allowed:
        hint = suggestion(str(value), (name for name in allowed if isinstance(name, str)))
        listed = ", ".join(map(str, allowed))
        raise InputError(f"`{argument}` must be one of {listed}. Received: {value!r}.{hint}")


def check_count(argument: str, value: object, minimum: int = 1) -> None:
    """Raises `InputError` unless `value` is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(
            f"`{argument}` must be a whole number of at least {minimum}. Received: {value!r}."
        )


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the package `{module}`. Install it from kerasperf's source folder "
            f'with: pip install ".[{extra}]"'
        ) from error
