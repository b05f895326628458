"""Setting a process up. A backend's `setup` loads its framework only when a function needs it."""

from typing import Protocol

from kerasperf.runtime.devices import Device
from kerasperf.runtime.threads import ThreadPlan


class Setup(Protocol):
    """`training/configure.py` calls the first five in order, and a job is joined before `start`.

    A function that takes `too_late` adds to it each setting that the framework has fixed already.

    Attributes:
        NEEDS_XLA: Whether a step without XLA would run one op at a time.
    """

    NEEDS_XLA: bool

    def threads_from_environment(self) -> dict[str, int | None]:
        """The sizes that the user's variables give to the pools of a `ThreadPlan`."""

    def choose_onednn(self, wanted: bool | None, too_late: list[str]) -> bool | None:
        """Before Keras is imported. Returns whether oneDNN is used, or None if that is unknown."""

    def choose_gpu_paths(self, wanted: tuple[str, ...], *, are_named: bool) -> tuple[str, ...]:
        """Those that this backend has, of the defaults or of those that the user has named."""

    def keep_compiled(self, is_wanted: bool) -> str | None:
        """Has compiled steps kept for later processes, and returns their folder if there is one."""

    def claim_device(self, local_rank: int, local_size: int, too_late: list[str]) -> Device:
        """Hides all GPUs but this worker's, and starts none. Only the result's `kind` is certain.

        Raises:
            JobError: The host has several GPUs, but fewer than workers.
        """

    def size_pools(
        self, cores: int, device: Device, given: dict[str, int | None], too_late: list[str]
    ) -> ThreadPlan:
        """Gives the framework its threads. A pool that it lacks, or sizes itself, has 0."""

    def start(self) -> Device:
        """Ends the set-up, and returns the device. JAX can join no job after this."""

    def current_device(self) -> Device:
        """The device that ops are placed on, with or without `kp.init`."""

    def prefers_xla(self, device: Device) -> bool:
        """Whether a step on `device` is compiled with XLA unless the user says otherwise."""

    def gpu_count(self) -> int:
        """How many GPUs the framework has found."""

    def peak_gpu_bytes(self) -> int | None:
        """The peak that it has allocated on this worker's GPU, if there is one."""

    def is_out_of_memory(self, error: Exception) -> bool:
        """Whether `error` is the framework's way to say that the device is full."""

    def hide_fallback_line(self, dtype: str) -> None:
        """Keeps the framework from repeating `kp.init`'s notice that `dtype` is emulated."""

    def load_tensorflow(self) -> None:
        """Imports TensorFlow for tf.data. Beside another backend, it gets no GPU."""

    def version(self) -> str:
        """The framework's."""
