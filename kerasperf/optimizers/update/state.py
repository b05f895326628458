"""The variables that a `DistributedOptimizer` saves, beside those of its inner optimizer."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras

from kerasperf import backend
from kerasperf.backend.interface.rows import Touched
from kerasperf.backend.interface.tensors import Variable
from kerasperf.optimizers.update.scalers import MEMORY_SIZE


class State:
    """Creates the variables on `optimizer`, and stores each under its name.

    Attributes:
        steps: The micro-batches so far, applied or not.
        scale, scaler_memory: The loss scale, and what its rule remembers.
        skipped, skipped_in_a_row: Counts of updates that were not applied.
        first_not_finite: The place, among `trained`, of the last skipped update's first bad
            gradient.
        micro_steps: How many micro-batches the open accumulation window holds.
        window_weight, sums: This worker's Σ weight and Σ multiplier·gradient over that window.
        groups: The same pair for each group of losses that counts by an amount of its own.
        touched: For a table among the `sums`, by its place, the rows that are not zero.
        trained: The model's variables that the optimizer was built for.
    """

    def __init__(self, optimizer: keras.optimizers.Optimizer, initial_scale: float) -> None:
        self._optimizer = optimizer
        self.steps = optimizer.variables[0]  # where every Keras optimizer counts them
        self._stored: dict[str, Variable] = {"steps": self.steps}
        self.scale = self._add("scale", "float32", value=initial_scale)
        self.scaler_memory = self._add("scaler_memory", "float32", shape=(MEMORY_SIZE,))
        self.skipped = self._add("skipped", "int")
        self.skipped_in_a_row = self._add("skipped_in_a_row", "int")
        self.first_not_finite = self._add("first_not_finite", "int")
        self.micro_steps = self._add("micro_steps", "int")
        self.shared = list(self._stored.values())  # equal on all workers, unlike what follows
        self.window_weight = self._add("window_weight", "float32")
        self.sums: list[Variable] = []
        self.groups: list[tuple[Variable, list[Variable]]] = []
        self.touched: dict[int, Touched] = {}
        self.trained: list[Variable] = []
        self._places: dict[int, int] = {}

    def build(self, variables: Sequence[Variable], *, accumulates: bool) -> None:
        self.trained = list(variables)
        self._places = {backend.tensors.key_of(v): place for place, v in enumerate(variables)}
        for place, variable in enumerate(variables if accumulates else []):
            dtype = keras.backend.standardize_dtype(variable.dtype)
            self.sums.append(self._add(f"sum_{place}", dtype, shape=tuple(variable.shape)))

    def grow(self, groups: int) -> None:
        """Makes room for that many. Only a step can tell how many a model has."""
        for group in range(len(self.groups), groups):
            sums = [
                self._add(f"group_{group}_sum_{place}", total.dtype, shape=tuple(total.shape))
                for place, total in enumerate(self.sums)
            ]
            self.groups.append((self._add(f"group_{group}_weight", "float32"), sums))

    def place_of(self, variable: Variable) -> int:
        """Where `variable` stands among `trained`."""
        if (key := backend.tensors.key_of(variable)) not in self._places:
            raise ValueError(
                f"Unknown variable: {variable}. An optimizer works on the variables that it was "
                "built for. After unfreezing layers, compile the model with a new optimizer."
            )
        return self._places[key]

    def save(self, store: Any) -> None:
        for name, variable in self._stored.items():
            store[name] = variable.numpy()

    def load(self, store: Any) -> None:
        stored = set(store.keys())
        while self.sums and f"group_{len(self.groups)}_weight" in stored:
            self.grow(len(self.groups) + 1)
        if stored != set(self._stored):
            warnings.warn(
                "The file's optimizer had other settings, or was not built. Its loss scale and "
                "accumulated gradients are not loaded.",
                stacklevel=2,
            )
            return
        for name, variable in self._stored.items():
            variable.assign(store[name])
        self.forget_rows()

    def forget_rows(self) -> None:
        """Is called when the `sums` have been assigned to."""
        for rows in self.touched.values():
            rows.forget()

    def _add(
        self, name: str, dtype: str, shape: tuple[int, ...] = (), value: float = 0
    ) -> Variable:
        start = keras.initializers.Constant(value) if value else "zeros"
        self._stored[name] = self._optimizer.add_variable(shape, start, dtype, name=name)
        return self._stored[name]
