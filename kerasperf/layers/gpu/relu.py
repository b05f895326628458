"""A ReLU whose gradient needs only its outputs, so that its inputs are never stored."""

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_jvp
def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


@relu.defjvp
def _tangent(given: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = relu(*given)
    return y, jnp.where(y != 0, *tangents, 0)  # XLA would turn `y > 0` back into `x > 0`
