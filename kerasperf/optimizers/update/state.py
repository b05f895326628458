"""The variables that a `DistributedOptimizer` saves, beside those of its inner optimizer."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasperf import backend
from kerasperf.backend.interface.rows import Touched
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.optimizers.masters.masters import add_master, is_narrow, update_dtype
from kerasperf.optimizers.update.scalers import MEMORY_SIZE

_MASTER = "master_"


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
        masters: For each of those that has 16 bits its float32 copy, and else None.
        pieces: Into how many a memory plan cuts each micro-batch. They are summed in the window.
        piece: If there are several, how many of this micro-batch's have come.
        scratch: The variables that serve only the pieces. They are zero between two micro-batches,
            and are not saved.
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
        self.masters: list[Variable | None] = []
        self._places: dict[int, int] = {}
        self.pieces, self._accumulates = 1, False
        self.piece: Variable = None
        self.scratch: list[Variable] = []

    def build(self, variables: Sequence[Variable], *, accumulates: bool) -> None:
        self.trained = list(variables)
        self._places = {backend.tensors.key_of(v): place for place, v in enumerate(variables)}
        self._accumulates = accumulates
        self.masters = [add_master(self._optimizer, v) if is_narrow(v) else None for v in variables]
        self.cut_into(self.pieces)

    def cut_into(self, pieces: int) -> None:
        """Sets `pieces`, between two micro-batches. The step must then be traced anew."""
        self.pieces = pieces
        if not self.sums and (self._accumulates or pieces > 1):
            for place, variable in enumerate(self.trained):
                dtype = update_dtype(variable)
                self.sums.append(self._add_sum(f"sum_{place}", dtype, tuple(variable.shape)))
        if pieces > 1 and self.piece is None:
            self.piece = self._add_scratch("piece", "int", ())
            self.touched.clear()

    def count_piece(self) -> None:
        """Is called in each step, and then `ends_batch` holds for that step."""
        if self.pieces > 1:
            self.piece.assign(ops.mod(ops.add(self.piece, 1), self.pieces))
        self.steps.assign_add(self.ends_batch())

    def ends_batch(self) -> Tensor:
        """1 if the latest piece was the last of its micro-batch, else 0."""
        return 1 if self.pieces == 1 else ops.cast(ops.equal(self.piece, 0), self.steps.dtype)

    def positions(self) -> list[Variable]:
        """All are 0 unless the window is open."""
        return [self.micro_steps, *([self.piece] if self.pieces > 1 else [])]

    def window(self) -> list[Variable]:
        """All the sums of the open window."""
        groups = [(self.window_weight, self.sums), *self.groups]
        return [variable for weight, sums in groups for variable in (weight, *sums)]

    def grow(self, groups: int) -> None:
        """Makes room for that many. Only a step can tell how many a model has."""
        for group in range(len(self.groups), groups):
            sums = [
                self._add_sum(f"group_{group}_sum_{place}", total.dtype, tuple(total.shape))
                for place, total in enumerate(self.sums)
            ]
            self.groups.append((self._add_sum(f"group_{group}_weight", "float32", ()), sums))

    def has(self, variable: Variable) -> bool:
        """Whether it is among `trained`."""
        return backend.tensors.key_of(variable) in self._places

    def place_of(self, variable: Variable) -> int:
        """Where `variable` stands among `trained`."""
        if (key := backend.tensors.key_of(variable)) not in self._places:
            raise ValueError(
                f"Unknown variable: {variable}. An optimizer works on the variables that it was "
                "built for. After unfreezing layers, compile the model with a new optimizer."
            )
        return self._places[key]

    def save(self, store: Any) -> None:
        for name, variable in (self._stored | self._named_masters()).items():
            store[name] = variable.numpy()

    def load(self, store: Any) -> None:
        stored = {name for name in list(store.keys()) if not name.startswith(_MASTER)}
        for name, master in self._named_masters().items():
            if name in store.keys():  # noqa: SIM118  (it is no dict)
                master.assign(store[name])
        while self._accumulates and f"group_{len(self.groups)}_weight" in stored:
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

    def _named_masters(self) -> dict[str, Variable]:
        return {f"{_MASTER}{place}": m for place, m in enumerate(self.masters) if m is not None}

    def _add_sum(self, name: str, dtype: str, shape: tuple[int, ...]) -> Variable:
        return (self._add if self._accumulates else self._add_scratch)(name, dtype, shape)

    def _add_scratch(self, name: str, dtype: str, shape: tuple[int, ...]) -> Variable:
        self.scratch.append(self._optimizer.add_variable(shape, "zeros", dtype, name=name))
        return self.scratch[-1]

    def _add(
        self, name: str, dtype: str, shape: tuple[int, ...] = (), value: float = 0
    ) -> Variable:
        start = keras.initializers.Constant(value) if value else "zeros"
        self._stored[name] = self._optimizer.add_variable(shape, start, dtype, name=name)
        return self._stored[name]
