"""16-bit weights, against stock Keras's optimizers on float32 variables."""

import keras
import numpy as np
import pytest
from backends import tensorflow_only
from keras import ops, optimizers
from toy import data, dense_model, fit

import kerasperf as kp
from kerasperf.optimizers import internals
from kerasperf.optimizers.distributed import counters_of

pytestmark = pytest.mark.backends
NARROW = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def masters_of(optimizer):
    return [master.numpy() for master in counters_of(optimizer)[0].masters]


def sparing_adamw():
    optimizer = optimizers.AdamW(1e-4, weight_decay=0.5, global_clipnorm=1.0)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


@NARROW
@pytest.mark.parametrize(
    "create",
    [
        sparing_adamw,
        lambda: optimizers.Muon(1e-4, exclude_layers=["other"]),
        lambda: kp.optimizers.LARC(kp.optimizers.NovoGrad(1e-4)),
    ],
)
def test_the_master_takes_float32s_steps_and_the_weight_is_its_rounding(dtype, create):
    rng, shapes = np.random.default_rng(0), {"kernel": (3, 3), "other": (3, 3), "bias": (3,)}

    def draw():
        return [rng.normal(size=shape).astype(dtype) for shape in shapes.values()]

    start, gradients = dict(zip(shapes, draw(), strict=True)), [draw() for _ in range(3)]
    narrow = [keras.Variable(value, name=name) for name, value in start.items()]
    wide = [keras.Variable(value.astype("f4"), name=name) for name, value in start.items()]
    ours, theirs = kp.DistributedOptimizer(create(), loss_scale=None), create()
    for step in gradients:
        ours.apply(list(map(ops.convert_to_tensor, step)), narrow)
        theirs.apply([ops.convert_to_tensor(gradient.astype("f4")) for gradient in step], wide)
    for weight, master, expected in zip(narrow, masters_of(ours), wide, strict=True):
        np.testing.assert_allclose(master, expected.numpy(), atol=1e-6, rtol=0)
        assert weight.numpy().tobytes() == master.astype(dtype).tobytes()
    assert [v.dtype for v in ours.inner_optimizer.variables] == [v.dtype for v in theirs.variables]


@NARROW
def test_small_steps_add_up_under_xla_and_assigned_weights_replace_the_master(dtype):
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype=dtype)
    model = keras.Sequential([keras.Input((1,)), layer])
    kp.compile(model, optimizers.SGD(1e-4), "mae", jit_compile=True, accumulation_steps=2)
    x, y = np.ones((200, 1), "f4"), np.zeros((200, 1), "f4")  # each gradient is 1
    fit(model, x, y, batch_size=1)
    assert masters_of(model.optimizer)[0].item() == pytest.approx(0.99, abs=1e-5)
    assert layer.kernel.numpy() == np.array(0.99, dtype)
    model.set_weights([np.array([[2.0]])])
    fit(model, x, y, batch_size=1)
    assert masters_of(model.optimizer)[0].item() == pytest.approx(1.99, abs=1e-5)


def test_a_saved_model_goes_on_with_its_masters_averages_and_statistics(tmp_path):
    keras.config.set_dtype_policy("bfloat16")
    model = dense_model(keras.layers.BatchNormalization())
    optimizer = optimizers.Adam(1e-3, use_ema=True, ema_momentum=0.5)
    kp.compile(model, optimizer, "mse")
    x, y = data()
    options = {"validation_data": (x, y), "callbacks": [keras.callbacks.SwapEMAWeights()]}
    history = fit(model, x, y, batch_size=4, **options).history
    assert history["val_loss"][0] == pytest.approx(model.evaluate(x, y, 4, verbose=0))
    model.save(tmp_path / "model.keras")
    loaded = kp.load_model(tmp_path / "model.keras")
    for found, wanted in zip(
        [*loaded.weights, *loaded.optimizer.variables],
        [*model.weights, *model.optimizer.variables],
        strict=True,
    ):
        assert found.numpy().tobytes() == wanted.numpy().tobytes()
    assert {weight.dtype for weight in loaded.trainable_weights} == {"bfloat16"}


@pytest.mark.parametrize(("dtype", "spread"), [("float16", 1000.0), ("bfloat16", 3.0)])
def test_moving_statistics_arrive(dtype, spread):
    norm = keras.layers.BatchNormalization(dtype=dtype)
    model = keras.Sequential([keras.Input((1,)), norm])
    kp.compile(model, optimizers.SGD(0.0), "mse", loss_scale=None)
    x = np.tile(np.float32([[0], [2 * spread]]), (300, 1))
    fit(model, x, np.zeros_like(x), batch_size=2)
    share = 1 - 0.99**300
    assert float(norm.moving_mean[0]) == pytest.approx(share * spread, rel=1e-4)
    assert float(norm.moving_variance[0]) == pytest.approx(1 + share * (spread**2 - 1), rel=1e-4)


def test_normalization_adapts_to_a_variance_past_float16():
    keras.config.set_dtype_policy("float16")
    layer, x = keras.layers.Normalization(), np.float32([[0], [2000]])
    layer.adapt(x)
    np.testing.assert_allclose(layer(x), [[-1], [1]])


def test_statistics_that_were_built_in_16_bits_are_widened():
    norm = keras.layers.BatchNormalization(dtype="float16")
    model = keras.Sequential([keras.Input((1,)), norm])
    internals.refill(norm.moving_mean, np.float16([3]))  # as without kp.init
    kp.compile(model, "sgd", "mse")
    assert (norm.moving_mean.numpy().dtype, float(norm.moving_mean[0])) == (np.float32, 3)


@tensorflow_only
def test_tensorflows_own_variables_get_masters_too():
    import tensorflow as tf

    weight = tf.Variable([1.0], dtype="float16")
    optimizer = kp.DistributedOptimizer(optimizers.Adam(1e-4), loss_scale=None)
    for _ in range(20):
        optimizer.apply([tf.ones([1], "float16")], [weight])
    assert weight.numpy() == np.float16(0.998)
