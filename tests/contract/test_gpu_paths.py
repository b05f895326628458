"""The paths for a GPU, on whatever device JAX has, against the plain maths."""

import contextlib
import dataclasses
import gc

import keras
import numpy as np
import pytest
from backends import jax_only

import kerasperf as kp
from kerasperf.models import ctc
from kerasperf.runtime import gpu_paths, settings

jax = pytest.importorskip("jax")
jnp = jax.numpy

pytestmark = [pytest.mark.backends, jax_only]


@pytest.fixture(autouse=True)
def _exact():
    with jax.default_matmul_precision("highest"):
        yield


@contextlib.contextmanager
def trying(paths):
    before = settings.current()
    named = {"gpu_paths": gpu_paths.parse(paths), "gpu_paths_are_auto": False}
    settings.set_current(dataclasses.replace(before, **named))
    try:
        yield
    finally:
        settings.set_current(before)


def normal(*shape, seed=0, dtype="float32"):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape).astype(dtype))


def assert_close(found, wanted, tolerance):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        a, b = np.asarray(a, "float64"), np.asarray(b, "float64")
        assert a.shape == b.shape and np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)


def with_gradients(function, *arguments):
    def both(*arguments):
        outputs, backward = jax.vjp(lambda *a: function(*a).astype("float32"), *arguments)
        return outputs, backward(normal(*outputs.shape, seed=9))

    return jax.jit(both)(*arguments)


def plain_norm(x, gamma, beta, axes, real=1.0):
    x, real = x.astype("float32"), jnp.broadcast_to(real, x.shape)
    mean = (x * real).sum(axes, keepdims=True) / real.sum(axes, keepdims=True)
    variance = ((x - mean) ** 2 * real).sum(axes, keepdims=True) / real.sum(axes, keepdims=True)
    return (x - mean) / jnp.sqrt(variance + 1e-3) * gamma + beta


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 3e-3)])
@pytest.mark.parametrize("case", ["plain", "block", "masked", "one channel"])
def test_batch_norm(case, dtype, tolerance):
    from kerasperf.layers.gpu.normalization import batch_norm

    channels = 1 if case == "one channel" else 5
    x, residual = (normal(4, 40, channels, seed=seed, dtype=dtype) for seed in (0, 1))
    real = (normal(4, 40, 1, seed=2) > 0).astype("float32") if case == "masked" else None

    def fast(x, gamma, beta, residual):
        ends = {"residual": residual, "relu": True} if case == "block" else {}
        return batch_norm(x, gamma, beta, -1, 1e-3, real=real, **ends)[0]

    def plain(x, gamma, beta, residual):
        y = plain_norm(x, gamma, beta, (0, 1), 1.0 if real is None else real)
        return jax.nn.relu(y + residual) if case == "block" else y

    given = x, normal(channels, seed=3), normal(channels, seed=4), residual
    assert_close(with_gradients(fast, *given), with_gradients(plain, *given), tolerance)


def test_one_pass_does_not_cancel_far_from_zero():
    from kerasperf.layers.gpu.normalization import batch_norm

    x = normal(64, 3, 50) + 3000
    _, mean, variance = batch_norm(x, jnp.ones(3), jnp.zeros(3), 1, 1e-3)
    exact = np.asarray(x, "float64")
    assert_close([mean, variance], [exact.mean((0, 2)), exact.var((0, 2))], 1e-5)


def test_layer_norm_and_the_gradient_of_its_gradient():
    from kerasperf.layers.gpu.normalization import layer_norm

    def of_input(function):
        return jax.grad(lambda *given: (function(*given) * normal(3, 4, 20, seed=5)).sum())

    given = normal(3, 4, 20), normal(20, seed=1), normal(20, seed=2)
    fast, plain = lambda *a: layer_norm(*a, 1e-3), lambda *a: plain_norm(*a, -1)
    assert_close(with_gradients(fast, *given), with_gradients(plain, *given), 1e-5)
    assert_close(*(with_gradients(of_input(f), *given) for f in (fast, plain)), 1e-5)


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(
    ("sides", "taps"), [((14, 14), (7, 7)), ((11, 8), (3, 4)), ((5, 6), (1, 2))]
)
def test_stem(sides, taps, padding):
    from kerasperf.layers.gpu import stem

    given = normal(2, *sides, 3), normal(*taps, 3, 5, seed=1)
    fast = with_gradients(lambda x, k: stem.convolve(x, k, padding), *given)
    assert_close(fast, with_gradients(lambda x, k: keras.ops.conv(x, k, 2, padding), *given), 1e-5)


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(("length", "taps", "rate"), [(12, 5, 2), (13, 4, 3), (11, 2, 5)])
def test_dilation(length, taps, rate, padding):
    from kerasperf.layers.gpu import dilation

    given = normal(2, length, 3), normal(taps, 3, 5, seed=1)
    fast = with_gradients(lambda x, k: dilation.convolve(x, k, rate, padding), *given)
    plain = with_gradients(lambda x, k: keras.ops.conv(x, k, 1, padding, None, rate), *given)
    assert_close(fast, plain, 1e-5)


def looped_max_pool(images, upstream, window, strides, before):
    outputs, gradient = np.zeros_like(upstream), np.zeros_like(images)
    for image, row, column, channel in np.ndindex(upstream.shape):
        starts = np.array([row, column]) * strides - before
        places = [(image, *(starts + tap), channel) for tap in np.ndindex(window)]
        inside = [p for p in places if min(p) >= 0 and all(np.less(p, images.shape))]
        best = max(inside, key=images.__getitem__)
        outputs[image, row, column, channel] = images[best]
        gradient[best] += upstream[image, row, column, channel]
    return outputs, gradient


@pytest.mark.parametrize(
    ("window", "strides", "padding", "margin", "before"),
    [
        ((3, 3), (2, 2), "valid", 1, (1, 1)),
        ((2, 2), (2, 2), "valid", 0, (0, 0)),
        ((3, 2), (1, 3), "same", 0, (1, 0)),
        ((1, 4), (2, 3), "valid", 0, (0, 0)),
    ],
)
def test_max_pool_gives_a_tie_to_the_first(window, strides, padding, margin, before):
    layer = kp.layers.MaxPooling2D(window, strides, padding, margin=margin, dtype="float32")
    images = jnp.round(normal(2, 7, 8, 3)) - 5
    with trying("max_pool"):
        found = with_gradients(layer, images)
        assert "reduce_window" not in str(jax.make_jaxpr(layer)(images))
    upstream = np.asarray(normal(*layer.compute_output_shape(images.shape), seed=9))
    assert_close(
        found, looped_max_pool(np.asarray(images), upstream, window, strides, before), 1e-6
    )


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("mixed_float16", 3e-3), ("mixed_bfloat16", 2e-2)]
)
@pytest.mark.parametrize(
    ("size", "stride", "gamma"), [(1, 1, 1.0), (1, 2, 1.0), (1, 1, 0.0), (3, 1, 1.0)]
)
def test_a_convolution_with_its_batch_norm(size, stride, gamma, dtype, tolerance):
    convolution = kp.layers.Conv2D(24, size, stride, "same", dtype=dtype)
    norm = kp.layers.BatchNormalization(momentum=0.0, dtype=dtype)
    count = 3000 if jax.default_backend() == "gpu" else 72  # as many rows as ResNet50 sums there
    x = jax.nn.relu(normal(count, 16, 16, 8) + 1).astype(norm.compute_dtype)
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), convolution, norm])
    model.dtype_policy, others = dtype, [v.value for v in model.non_trainable_variables]
    kernel = normal(size, size, 8, 24, seed=1).astype(x.dtype).astype("float32")
    weights = [kernel, normal(24, seed=2), gamma * normal(24, seed=3), normal(24, seed=4)]

    def fast(x, *weights):
        outputs, moments = model.stateless_call(weights, others, x, training=True)
        return outputs.astype("float32"), moments

    def plain(x, kernel, bias, gamma, beta):
        z = keras.ops.conv(x.astype("float32"), kernel, stride, "same") + bias
        return plain_norm(z, gamma, beta, (0, 1, 2)), [z.mean((0, 1, 2)), z.var((0, 1, 2))]

    upstream = plain(x, *weights)[0]  # so that much goes back through the mean and the variance
    upstream = (upstream + 2 * normal(*upstream.shape)).astype(x.dtype) / 1024

    def run(function):
        def loss(*given):
            outputs, moments = function(*given)
            return (outputs * upstream).sum(), (outputs, moments)

        return jax.jit(jax.grad(loss, range(5), has_aux=True))(x, *weights)

    with trying("batch_norm,folding"):
        gradients, found = run(fast)
        assert ("f32[8,8]" in str(jax.make_jaxpr(fast)(x, *weights))) == (size == 1)
    wanted = run(plain)
    assert not gradients[2].any()  # the bias cancels
    assert_close(
        [gradients[:2], gradients[3:], found], [wanted[0][:2], wanted[0][3:], wanted[1]], tolerance
    )


@pytest.mark.parametrize("use_bias", [False, True])
def test_a_folded_convolution_still_serves_others_and_is_then_forgotten(use_bias):
    from kerasperf.layers.gpu import folding

    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("mixed_float16")
    images = keras.Input((8, 8, 2))
    wide = keras.layers.Conv2D(8, 1, use_bias=use_bias, bias_initializer="ones")(images)
    outputs = keras.layers.Activation("relu")(keras.layers.BatchNormalization(scale=False)(wide))
    stock = keras.Model(images, [outputs, wide])
    weights, others = ([v.value for v in vs] for vs in (stock.weights[:-2], stock.weights[-2:]))

    def run(model):
        def joined(x):
            # Squared, so that a value which rounds to the other side of zero changes little.
            return jnp.stack(model.stateless_call(weights, others, x, training=True)[0]) ** 2

        return with_gradients(joined, normal(4, 8, 8, 2))

    wanted = run(stock)
    with trying("all"):
        assert_close(run(kp.accelerate(stock)), wanted, 5e-3)
    jax.clear_caches()
    gc.collect()
    assert not folding._made


@pytest.mark.parametrize("letters", [3, 40])
def test_ctc(letters):
    logits = 3 * normal(3, 2 * letters + 9, 6)
    labels = np.random.default_rng(0).integers(0, 5, (3, letters))
    labels[1, 2:] = -1

    def loss(logits):
        return ctc.clip_losses(labels, logits)

    def by_keras(logits):
        lengths = (labels >= 0).sum(1), np.full(3, logits.shape[1])
        return keras.ops.ctc_loss(np.maximum(labels, 0), logits, *lengths, mask_index=5)

    with trying("ctc"):
        assert_close(with_gradients(loss, logits), with_gradients(by_keras, logits), 1e-4)
        assert "pallas_call" in str(jax.make_jaxpr(loss)(logits))


def test_dropout_is_fair_fresh_and_the_same_backwards():
    from kerasperf.layers.gpu import dropout

    seeds, ones = keras.random.SeedGenerator(0), jnp.ones((512, 512))
    keys = [dropout.key_of(seeds.next()) for _ in range(2)]
    first, backward = jax.vjp(lambda x: dropout.dropout(x, keys[0], 0.25), ones)
    np.testing.assert_array_equal(backward(ones)[0], first)
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3])
    kept, later = np.asarray(first) > 0, np.asarray(dropout.dropout(ones, keys[1], 0.25)) > 0
    assert kept.mean() == pytest.approx(0.75, abs=0.004)
    for other in (later, *(np.roll(kept, shift) for shift in (1, 2, 64, 512, 2**16))):
        assert abs(np.corrcoef(kept.ravel(), other.ravel())[0, 1]) < 0.008  # four deviations


def test_cross_entropy():
    logits, labels = 5 * normal(3, 7, 30), np.random.default_rng(0).integers(0, 30, (3, 7))

    def loss(logits):
        return kp.models.TokenCrossentropy(0.1)(labels, logits)

    wanted = with_gradients(loss, logits)
    with trying("cross_entropy"):
        assert_close(with_gradients(loss, logits), wanted, 1e-5)


def plain_attention(queries, keys, values, bias, factor=1.0):
    scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys) / np.sqrt(queries.shape[-1])
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores + bias) * factor, values)


@pytest.mark.parametrize("path", ["cudnn_attention", "pallas_attention"])
@pytest.mark.parametrize("shape", [(2, 1, 1, 18), (6, 18), (2, 3, 6, 18)])
def test_attention(path, shape):
    from kerasperf.layers.gpu.attention import attend

    given = [normal(2, n, 3, 8, seed=seed, dtype="float16") for seed, n in enumerate((6, 18, 18))]
    bias = jnp.where(normal(*shape) > 0.5, -1e30, 0)
    with trying(path):
        found = with_gradients(lambda *a: attend(*a, bias, 0, None), *given)
    wide = [tensor.astype("float32") for tensor in given]
    assert_close(found, with_gradients(lambda *a: plain_attention(*a, bias), *wide), 5e-3)


def test_the_pallas_kernels_drop_the_same_weights_in_both_directions():
    from kerasperf.layers.gpu.pallas_attention import attend

    key, given = jnp.array([5, 7], "uint32"), [normal(2, 16, 3, 16, seed=seed) for seed in range(3)]
    identity = jnp.broadcast_to(jnp.eye(16)[None, :, None], (2, 16, 3, 16))
    kept = attend(*given[:2], identity, None, key, 0.25).swapaxes(1, 2) > 0
    assert kept.mean() == pytest.approx(0.75, abs=0.04)
    assert len({head.tobytes() for head in np.asarray(kept).reshape(6, -1)}) == 6
    found = with_gradients(lambda *a: attend(*a, None, key, 0.25), *given)
    wanted = with_gradients(lambda *a: plain_attention(*a, 0, kept / 0.75), *given)
    assert_close(found, wanted, 1e-5)


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
def test_the_pallas_kernels_lower_to_triton(monkeypatch):
    from kerasperf.layers.gpu.pallas_attention import attend

    def loss(*tensors):
        mixed = attend(*tensors, None, jnp.zeros(2, "uint32"), 0.1).astype("float32")
        return ctc.clip_losses(np.ones((2, 5)), mixed[:, :, 0]).sum()

    tensors = [normal(2, 64, 8, 64, dtype="float16")] * 3
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    card = jax.sharding.AbstractDevice("NVIDIA H100", None, "gpu")
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=card)
    with trying("ctc"), jax.sharding.use_abstract_mesh(mesh):
        lowered = jax.jit(jax.grad(loss)).trace(*tensors).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("xla.gpu.triton") == 3


def _stock_attention():
    x = ids = keras.Input((6,), dtype="int32")
    x = keras.layers.Embedding(9, 16, mask_zero=True)(x)
    x = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(2, 8)(x, x))
    return kp.accelerate(keras.Model(ids, x)), np.array([[1, 2, 3, 0, 0, 0], [4, 5, 6, 7, 8, 1]])


def _model(name):
    from kerasperf.models import resnet, transformer

    ids = np.random.default_rng(0).integers(4, 30, (2, 3, 8)) * (np.arange(8) < 6)
    if name == "resnet":
        model = resnet.resnet(name, (1,), 4, 16, "channels_last", None)
        return model, normal(4, 16, 16, 3)
    if name == "transformer":
        return transformer.Transformer(30, 16, 32, 2, 1, 0, 0, 0), tuple(ids)
    if name == "speech":
        model = kp.models.create("jasper_tiny", width=0.1, dropout=0.0)
        return model, (normal(2, 24, 64), jnp.array([24, 16]))
    return _stock_attention()


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("resnet", "all"),
        ("speech", "all"),
        ("transformer", "all"),
        ("stock", "pallas_attention,layer_norm"),
    ],
)
def test_whole_models_agree_with_and_without_them(name, paths):
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("float32" if name in ("resnet", "speech") else "mixed_float16")
    model, inputs = _model(name)
    others = [variable.value for variable in model.non_trainable_variables]

    def run():
        def loss(weights):
            outputs, state = model.stateless_call(weights, others, inputs, training=True)
            return (outputs * normal(*outputs.shape)).sum(), (outputs, state)

        weights = [variable.value for variable in model.trainable_variables]
        traced = jax.jit(jax.grad(loss, has_aux=True)).trace(weights)
        gradients, (outputs, state) = traced.lower().compile()(weights)
        return str(traced.jaxpr), [np.concatenate(gradients, None), outputs, *state]

    plain, wanted = run()
    with trying(paths):
        fast, found = run()
    assert "optimization_barrier" in fast and "optimization_barrier" not in plain
    assert_close(found, wanted, 1e-3 if name in ("resnet", "speech") else 1e-2)


def test_keras_can_still_infer_a_shape_through_them():
    class Block(keras.Layer):
        def build(self, shape):
            self.parts = [keras.layers.Conv2D(8, 3, 2), keras.layers.BatchNormalization()]
            self.parts += [keras.layers.Dropout(0.5), keras.layers.LayerNormalization()]
            self.attention = keras.layers.MultiHeadAttention(2, 8)

        def call(self, x):
            for part in self.parts:
                x = part(x)
            return self.attention(x[:, 0], x[:, 0])

    keras.config.set_dtype_policy("mixed_bfloat16")
    images = keras.Input((15, 15, 3))
    with trying("all"):
        model = kp.accelerate(keras.Model(images, Block()(images)))
        assert model(keras.Input((15, 15, 3)), training=True).shape == (None, 7, 8)


def test_they_take_an_empty_batch_and_an_activation_that_has_no_config():
    layers = [keras.layers.Conv1D(4, 3, dilation_rate=2), keras.layers.Activation(jax.nn.silu)]
    layers += [keras.layers.Reshape((2, 2, 4)), keras.layers.MaxPooling2D()]
    with trying("all"):
        model = kp.accelerate(keras.Sequential([keras.Input((8, 3)), *layers]))
        outputs, (gradient,) = with_gradients(model, normal(0, 8, 3))
    assert (outputs.shape, gradient.shape) == ((0, 1, 1, 4), (0, 8, 3))
