"""The part of `MultiHeadAttention` between its projections."""

from typing import Any

import keras
from keras import ops

from kerasperf.backend import internals
from kerasperf.layers import routes
from kerasperf.layers.attention import causal_bias, hiding
from kerasperf.layers.matmul import matmul


def attend(
    layer: keras.layers.MultiHeadAttention,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any = None,
    training: bool | None = None,
    return_attention_scores: bool = False,
    **causal: bool,
) -> tuple[Any, Any]:
    """All three and the result are (batch, length, heads, depth). It returns no scores."""
    is_plain = len(query.shape) == 4 and routes.takes(query) and not return_attention_scores
    if is_plain and (_is_unfused(query) or routes.tries_attention()):
        is_causal = causal.get("use_causal_mask", False)
        if (
            mixed := _mix(layer, query, key, value, attention_mask, training, is_causal)
        ) is not None:
            return mixed, None
    stock = getattr(keras.layers.MultiHeadAttention, internals.ATTENDS)
    return stock(
        layer, query, key, value, attention_mask, training, return_attention_scores, **causal
    )


def _mix(
    layer: Any, query: Any, key: Any, value: Any, mask: Any, training: Any, is_causal: bool
) -> Any:
    bias = sees_any = None
    if is_causal:  # Keras then has no other mask
        bias = causal_bias(ops.shape(query)[1], ops.shape(key)[1])
    elif mask is not None:
        while len(mask.shape) < 4:
            mask = ops.expand_dims(mask, -3)
        mask = ops.cast(mask, "bool")
        bias = hiding(ops.logical_not(mask))
        # A query that may see no key gives nothing under dropout, and else the values' mean.
        sees_any = ops.cast(ops.swapaxes(ops.any(mask, axis=3, keepdims=True), 1, 2), query.dtype)
        query = query * sees_any
    dropout = internals.attention_dropout(layer)
    mixed = None
    if routes.tries_attention():
        from kerasperf.layers.gpu.attention import attend

        rate = layer.dropout if training else 0
        mixed = attend(query, key, value, bias, rate, dropout.seed_generator if rate else None)
    if mixed is None and _is_unfused(query):
        mixed = _unfused(query, key, value, bias, lambda x: dropout(x, training=training))
    return mixed * sees_any if layer.dropout and not (mixed is None or mask is None) else mixed


def _is_unfused(query: Any) -> bool:
    """On a CPU, JAX's own attention refuses float16."""
    return routes.on_cpu() or (query.dtype == "float16" and not routes.on_gpu())


def _unfused(query: Any, key: Any, value: Any, bias: Any, dropout: Any) -> Any:
    query, key, value = (ops.transpose(x, (0, 2, 1, 3)) for x in (query, key, value))
    scaled = ops.cast(query, "float32") * query.shape[-1] ** -0.5
    scores = matmul(scaled, ops.cast(key, "float32"), transpose_b=True)
    weights = ops.cast(ops.softmax(scores if bias is None else scores + bias), value.dtype)
    return ops.transpose(matmul(dropout(weights), value), (0, 2, 1, 3))
