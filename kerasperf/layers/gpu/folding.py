"""A widening 1 x 1 convolution and its batch norm, as one product.

Batch norm finds the convolution by a note on the traced tensor, so any model's layers fold. The
outputs' mean and variance follow from the mean and covariance of the narrow inputs. So the norm's
scale goes into the kernel, and its input, a wide tensor, is never made or kept.
"""

import dataclasses
import functools
import math
import weakref

import jax
import jax.numpy as jnp
from jax import Array

_WIDENING, _ROWS_FOR_A_CHANNEL = 2, 64  # estimates of where the covariance starts to pay
_ROWS_IN_A_SUM = 2**14
_exact = functools.partial(jnp.matmul, precision="highest")


@dataclasses.dataclass(frozen=True)
class Convolution:
    """How a traced tensor was made. All have their channels last."""

    inputs: Array
    kernel: Array
    strides: tuple[int, ...]
    bias: Array | None = None
    before_bias: Array | None = None  # only with a bias: a note that held its tensor would never go

    @property
    def folds(self) -> bool:
        *taps, channels, filters = self.kernel.shape
        rows = self.inputs.size // channels // math.prod(self.strides)
        is_worth_it = filters >= _WIDENING * channels and rows >= _ROWS_FOR_A_CHANNEL * channels
        return set(taps) == {1} and self.inputs.dtype.itemsize == 2 and is_worth_it


_made: dict[int, Convolution] = {}


def note(outputs: Array, convolution: Convolution) -> None:
    """A batch norm may start from `convolution`. XLA then drops `outputs`, unless others use it."""
    if isinstance(outputs, jax.core.Tracer):
        _made[id(outputs)] = convolution
        weakref.finalize(outputs, _made.pop, id(outputs), None)


def origin_of(outputs: Array) -> Convolution | None:
    return _made.get(id(outputs))


def normalized(
    convolution: Convolution, gamma: Array, beta: Array, epsilon: float
) -> tuple[Array, Array, Array]:
    """As `normalization.batch_norm` of the outputs without their bias."""
    x = convolution.inputs[:, *(slice(None, None, stride) for stride in convolution.strides)]
    kernel = convolution.kernel.reshape(convolution.kernel.shape[-2:]).astype(jnp.float32)
    y, *moments = _fold(x, kernel, gamma, beta, epsilon)
    return y, *jax.lax.stop_gradient(moments)


def _over_rows(a: Array, b: Array) -> Array:
    """In parts: tensor cores cut each partial sum short, which adds up over many rows."""
    rows = a.size // a.shape[-1]
    parts = math.gcd(rows, 2 ** (rows // _ROWS_IN_A_SUM).bit_length())
    a, b = (tensor.reshape(parts, -1, tensor.shape[-1]) for tensor in (a, b))
    return jnp.einsum("pri,prj->pij", a, b, preferred_element_type=jnp.float32).sum(0)


def _times(x: Array, matrix: Array) -> Array:
    """As a convolution, to which cuDNN can add a bias, a residual and a ReLU."""
    axes = "HWD"[: x.ndim - 2]
    layouts = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    kernel = jnp.expand_dims(matrix, range(len(axes)))
    return jax.lax.conv_general_dilated(x, kernel, (1,) * len(axes), "VALID", None, None, layouts)


def _forward(
    x: Array, kernel: Array, gamma: Array, beta: Array, epsilon: float
) -> tuple[tuple[Array, Array, Array], tuple]:
    rows = x.size // x.shape[-1]
    center = jnp.mean(x, tuple(range(x.ndim - 1)), jnp.float32)
    spread = _exact(_over_rows(x, x) / rows - jnp.outer(center, center), kernel)
    variance = jnp.maximum(jnp.sum(kernel * spread, 0), 0)
    inverse = jax.lax.rsqrt(variance + epsilon)
    scaled = (kernel * (gamma * inverse)).astype(x.dtype)
    offset = beta - jnp.sum(center[:, None] * scaled, 0)
    y = _times(x, scaled) + offset.astype(x.dtype)
    mean = jnp.sum(center[:, None] * kernel, 0)
    return (y, mean, variance), (x, kernel, gamma, center, spread, inverse)


def _backward(epsilon: float, kept: tuple, upstream: tuple) -> tuple[Array, ...]:
    (x, kernel, gamma, center, spread, inverse), to_y = kept, upstream[0]
    rows, scale = x.size // x.shape[-1], gamma * inverse
    to_beta = jnp.sum(to_y, tuple(range(x.ndim - 1)), jnp.float32)
    to_scaled = _over_rows(x, to_y) - jnp.outer(center, to_beta)
    to_gamma = jnp.sum(to_scaled * kernel, 0) * inverse
    slope = to_gamma * scale * inverse  # what goes back through the variance
    to_kernel = to_scaled * scale - spread * slope
    direct = (kernel * scale).astype(x.dtype)
    # As a mean over the rows, this matrix would round to zero in 16 bits.
    through = jnp.matmul(kernel * slope, kernel.T)
    size = jax.lax.stop_gradient(jnp.max(jnp.sum(jnp.abs(through), 0)) + 1e-30)
    narrow = (through / size).astype(x.dtype)
    centered = _times(x, narrow) - jnp.sum(center[:, None] * narrow, 0)
    rest = centered * (size / rows) + jnp.sum(direct * to_beta, 1) / rows
    return (_times(to_y, direct.T) - rest).astype(x.dtype), to_kernel, to_gamma, to_beta


_fold = jax.custom_vjp(lambda *given: _forward(*given)[0], nondiff_argnums=(4,))
_fold.defvjp(_forward, _backward)
