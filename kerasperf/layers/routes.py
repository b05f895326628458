"""Tells a layer where it runs, and so which route and which arithmetic it may use."""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from kerasperf import backend
from kerasperf.runtime import devices, settings
from kerasperf.runtime.precision import NARROW

_ISA_CAPS = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
_ISAS_WITH_BFLOAT16 = ("", "ALL", "DEFAULT", "AVX512_CORE_BF16", "AVX512_CORE_FP16")
_allows_defaults = contextvars.ContextVar("allows_defaults", default=False)
_is_portable = contextvars.ContextVar("is_portable", default=False)


def on_tensorflow() -> bool:
    return keras.config.backend() == "tensorflow"


def on_cpu() -> bool:
    """Whether the routes that are written for TensorFlow's CPU kernels apply."""
    return on_tensorflow() and not on_gpu()


def on_gpu() -> bool:
    return _device().is_gpu


def tries(path: str) -> bool:
    """Whether this one of `runtime.gpu_paths` is on."""
    chosen = settings.current()
    if chosen is None or path not in chosen.gpu_paths:
        return False
    return _allows_defaults.get() or not chosen.gpu_paths_are_auto


@contextlib.contextmanager
def with_default_paths() -> Iterator[None]:
    """For code that takes one gradient, backwards, and is not exported."""
    token = _allows_defaults.set(True)
    try:
        yield
    finally:
        _allows_defaults.reset(token)


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """For a graph that goes to another runtime, which is quickest on the plain ops."""
    token = _is_portable.set(True)
    try:
        yield
    finally:
        _is_portable.reset(token)


def is_portable() -> bool:
    return _is_portable.get()


def tries_attention() -> bool:
    return tries("cudnn_attention") or tries("pallas_attention")


def wide(weight: Any) -> Any:
    """A 16-bit weight as float32. Any other is returned as it is."""
    is_narrow = keras.backend.standardize_dtype(weight.dtype) in NARROW
    return ops.cast(weight, "float32") if is_narrow else weight


def takes(inputs: Any) -> bool:
    """Whether the fast routes have kernels for the dtype of `inputs`."""
    return inputs.dtype.name in ("float32", "float16", "bfloat16")


def is_dense(inputs: Any) -> bool:
    """Whether it has a known rank, and is not sparse, ragged or of symbolic size."""
    if not on_tensorflow():
        import jax

        return isinstance(inputs, jax.Array) and all(isinstance(size, int) for size in inputs.shape)
    import tensorflow as tf

    return isinstance(inputs, tf.Tensor) and inputs.shape.rank is not None


def add_bias(outputs: Any, bias: Any) -> Any:
    """On a CPU, to the last axis. In 16 bits its gradient would be summed in 16 bits."""
    import tensorflow as tf

    wide = tf.nn.bias_add(tf.cast(outputs, tf.float32), tf.cast(bias, tf.float32))
    return tf.cast(wide, outputs.dtype)


def cpu_arithmetic(dtype: str) -> str:
    """The type in which a CPU best computes on tensors of `dtype`.

    TensorFlow's float16 kernels for CPUs mostly convert one number at a time, and some also sum
    in float16, which a GPU does not. Its bfloat16 kernels are quick only through oneDNN.
    """
    return "bfloat16" if dtype == "bfloat16" and _has_bfloat16_kernels() else "float32"


def is_slow_on_one_image() -> bool:
    """Whether oneDNN may be running without AVX-512, which every x86 with bfloat16 units has."""
    chosen = settings.current()
    return bool(chosen and chosen.onednn) and not _has_bfloat16_kernels()


def to_cpu_form(images: Any, channels_first: bool) -> Any:
    """`images`, or sequences, as the CPU kernels want them: channels last, in `cpu_arithmetic`."""
    if channels_first:
        images = ops.transpose(images, (0, *range(2, len(images.shape)), 1))
    return ops.cast(images, cpu_arithmetic(images.dtype.name))


def from_cpu_form(images: Any, channels_first: bool, dtype: str) -> Any:
    """Undoes `to_cpu_form`. A result overflows here, and its gradient in `to_cpu_form`."""
    images = ops.cast(images, dtype)
    last = len(images.shape) - 1
    return ops.transpose(images, (0, last, *range(1, last))) if channels_first else images


def _device() -> devices.Device:
    chosen = settings.current()
    return chosen.device if chosen else backend.setup.current_device()


def _has_bfloat16_kernels() -> bool:
    chosen = settings.current()
    cap = next(filter(None, map(os.environ.get, _ISA_CAPS)), "").upper()
    return (
        bool(chosen and chosen.onednn)
        and "bfloat16" in _device().fast_dtypes
        and (cap in _ISAS_WITH_BFLOAT16 or "AMX" in cap or cap.startswith("AVX10"))
    )
