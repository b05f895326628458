"""What a backend must provide: one protocol for each of its parts."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # so that mypy holds each backend's modules against the protocols
    import kerasperf.backend.jax.inputs
    import kerasperf.backend.jax.measuring
    import kerasperf.backend.jax.memory
    import kerasperf.backend.jax.rows
    import kerasperf.backend.jax.setup
    import kerasperf.backend.jax.steps
    import kerasperf.backend.jax.tensors
    import kerasperf.backend.tensorflow.inputs
    import kerasperf.backend.tensorflow.measuring
    import kerasperf.backend.tensorflow.memory
    import kerasperf.backend.tensorflow.rows
    import kerasperf.backend.tensorflow.setup
    import kerasperf.backend.tensorflow.steps
    import kerasperf.backend.tensorflow.tensors  # noqa: F401
    from kerasperf.backend import jax, tensorflow
    from kerasperf.backend.interface import inputs, measuring, memory, rows, setup, steps, tensors

    _inputs: tuple[inputs.Inputs, ...] = jax.inputs, tensorflow.inputs
    _measuring: tuple[measuring.Measuring, ...] = jax.measuring, tensorflow.measuring
    _memory: tuple[memory.Memory, ...] = jax.memory, tensorflow.memory
    _rows: tuple[rows.RowOperations, ...] = jax.rows, tensorflow.rows
    _setup: tuple[setup.Setup, ...] = jax.setup, tensorflow.setup
    _steps: tuple[steps.Steps, ...] = jax.steps, tensorflow.steps
    _tensors: tuple[tensors.Tensors, ...] = jax.tensors, tensorflow.tensors
