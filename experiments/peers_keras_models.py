"""The workloads of peers.py in stock Keras layers. Each function returns a model and its loss."""

from collections.abc import Sequence
from typing import Any

import keras
import peers_workloads as sizes
from keras import layers, ops


def resnet(size: int, depths: Sequence[int]) -> tuple[Any, Any]:
    def unit(x: Any, filters: int, window: int, stride: int = 1) -> Any:
        if window > 1 and stride > 1:
            x = layers.ZeroPadding2D(window // 2)(x)
        padding = "same" if stride == 1 else "valid"
        x = layers.Conv2D(
            filters, window, stride, padding, use_bias=False, kernel_initializer="he_normal"
        )(x)
        return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)

    images = keras.Input((size, size, 3))
    x = layers.ReLU()(unit(images, 64, 7, 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, depth in enumerate(depths):
        width = 64 * 2**stage
        for block in range(depth):
            stride = 2 if stage and not block else 1
            shortcut = x if block else unit(x, 4 * width, 1, stride)
            x = layers.ReLU()(unit(x, width, 1))
            x = layers.ReLU()(unit(x, width, 3, stride))
            x = layers.ReLU()(layers.Add()([unit(x, 4 * width, 1), shortcut]))
    logits = layers.Dense(sizes.CLASSES, dtype="float32")(layers.GlobalAveragePooling2D()(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return keras.Model(images, logits), loss


def application(size: int, name: str) -> tuple[Any, Any]:
    options = {"weights": None, "input_shape": (size, size, 3), "classifier_activation": None}
    model = getattr(keras.applications, name)(**options)
    return model, keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def distilbert(size: int) -> tuple[Any, Any]:
    """KerasHub's classifier, with the published sizes and new weights."""
    from keras_hub import models

    backbone = models.DistilBertBackbone(sizes.WORD_PIECES, 6, 12, 768, 3072)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return models.DistilBertTextClassifier(backbone, 2, preprocessor=None), loss


def transformer(
    size: int, width: int, dropout: float, depth: int = 6, vocabulary: int = sizes.VOCABULARY
) -> tuple[Any, Any]:
    start = keras.initializers.RandomNormal(stddev=width**-0.5)
    table = layers.ReversibleEmbedding(vocabulary, width, embeddings_initializer=start)
    signal = sizes.position_signal(size, width).astype(table.compute_dtype)

    def embed(ids: Any) -> Any:
        return layers.Dropout(dropout)(table(ids) * width**0.5 + signal)

    def norm(x: Any) -> Any:
        return layers.LayerNormalization(epsilon=1e-6)(x)

    def attend(x: Any, memory: Any = None, **mask: Any) -> Any:
        queries = norm(x)
        attention = layers.MultiHeadAttention(width // 64, 64, dropout=0.1, use_bias=False)
        change = attention(queries, queries if memory is None else memory, **mask)
        return x + layers.Dropout(dropout)(change)

    def feed_forward(x: Any) -> Any:
        hidden = layers.Dropout(dropout)(layers.Dense(4 * width, "relu")(norm(x)))
        return x + layers.Dropout(dropout)(layers.Dense(width)(hidden))

    def loss(labels: Any, logits: Any) -> Any:
        scores, labels = ops.log_softmax(logits), ops.cast(labels, "int32")
        right = ops.take_along_axis(scores, labels[..., None], axis=-1)[..., 0]
        losses = (sizes.SMOOTHING - 1) * right - sizes.SMOOTHING * ops.mean(scores, axis=-1)
        is_real = ops.cast(labels != 0, losses.dtype)
        return ops.sum(losses * is_real) / ops.sum(is_real)

    source, target = (keras.Input((size,), dtype="int32") for _ in range(2))
    is_real = ops.expand_dims(ops.not_equal(source, 0), 1)
    x = embed(source)
    for _ in range(depth):
        x = feed_forward(attend(x, attention_mask=is_real))
    memory, x = norm(x), embed(ops.pad(target[:, :-1], ((0, 0), (1, 0))))
    for _ in range(depth):
        x = feed_forward(attend(attend(x, use_causal_mask=True), memory, attention_mask=is_real))
    return keras.Model((source, target), table(norm(x), reverse=True)), loss


def speech(
    size: int, jasper: bool, groups: sizes.SpeechGroups = sizes.SPEECH_GROUPS, narrowing: int = 1
) -> tuple[Any, Any]:
    def unit(x: Any, window: int, filters: int, **options: Any) -> Any:
        x = layers.Conv1D(filters // narrowing, window, padding="same", use_bias=False, **options)(
            x
        )
        return layers.BatchNormalization(momentum=0.9)(x)

    def activate(x: Any, dropout: float) -> Any:
        return layers.Dropout(dropout)(layers.ReLU(None if jasper else 20)(x))

    def loss(labels: Any, logits: Any) -> Any:
        lengths = [ops.full(ops.shape(x)[:1], x.shape[1], "int32") for x in (labels, logits)]
        return ops.ctc_loss(ops.cast(labels, "int32"), logits, *lengths, sizes.LETTERS - 1)

    features, frames = keras.Input((size, sizes.MELS)), keras.Input((), dtype="int32")
    x, earlier = activate(unit(features, 11, 256, strides=2), 0.2), []
    for window, filters, dropout in groups:
        for repeats in (5, 5) if jasper else (3,):
            earlier.append(x)
            for repeat in range(1, repeats + 1):
                x = unit(x, window, filters)
                if jasper and repeat == repeats:
                    x = layers.Add()([x, *(unit(block, 1, filters) for block in earlier)])
                x = activate(x, dropout)
    x = activate(unit(activate(unit(x, 29, 896, dilation_rate=2), 0.4), 1, 1024), 0.4)
    logits = layers.Dense(sizes.LETTERS, dtype="float32")(x)
    return keras.Model((features, frames), logits), loss
