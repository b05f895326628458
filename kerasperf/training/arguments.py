"""The arguments of a call of one of Keras's methods."""

import inspect
from typing import Any

import keras


class Arguments:
    """Those of a call of `method`, to be read and changed by name wherever they stand."""

    def __init__(self, method: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._names = list(inspect.signature(method).parameters)[1 : len(arguments) + 1]
        self.arguments, self._options = list(arguments), options

    def get(self, name: str) -> Any:
        if name in self._names:
            return self.arguments[self._names.index(name)]
        return self._options.get(name)

    def set(self, name: str, value: Any) -> None:
        if name in self._names:
            self.arguments[self._names.index(name)] = value
        elif name in self._options:
            self._options[name] = value

    def callbacks(self) -> list[Any]:
        given = self.get("callbacks")
        return keras.tree.flatten(getattr(given, "callbacks", given))
