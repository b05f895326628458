"""What `--model` may name besides the zoo: a `.keras` file, or a function. Imports no backend."""

import re

from kerasperf.runtime.storage.paths import absolute

SUFFIX = ".keras"
_FUNCTION = re.compile(r"(?!\d)\w+(\.\w+)*(?<!\.py):(?!\d)\w+(\.\w+)*")


class Named(str):
    """A model of the user's own, as the command line named it.

    Only the flag's parser makes one. A run's record gives a plain `str`, and for that no file
    is opened and no module imported.
    """


def is_file(model: str) -> bool:
    return model.endswith(SUFFIX)


def is_own(model: object) -> bool:
    """Whether it is FILE.keras or package.module:function."""
    return isinstance(model, str) and (is_file(model) or bool(_FUNCTION.fullmatch(model)))


def named(model: str) -> Named:
    """A file's path is made absolute, so that it means the same in a flagfile and a record."""
    return Named(absolute(model) if is_file(model) else model)


def cure_for(model: str) -> str | None:
    """What to do about a value that seems meant as a model of one's own, and is none."""
    if re.search(r"\.py(:|$)", model):
        return "name the module as `import` does, such as nets.small:build for nets/small.py."
    if re.search(r"[./:]", model):
        return (
            "your own model must be FILE.keras or package.module:function. Save a model of "
            'another format anew, with model.save("FILE.keras").'
        )
    return None


def without_folder(model: str) -> str:
    """What stays the same when a model's file is moved."""
    return model.rpartition("/")[2]


def short_name(model: str) -> str:
    """What a folder can be called after."""
    last = re.split(r"[/:]", model.removesuffix(SUFFIX))[-1]
    return re.sub(r"[^\w.-]", "_", last) or "model"
