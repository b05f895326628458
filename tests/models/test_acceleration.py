"""`kp.accelerate` against the stock model that it was given."""

import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import kerasperf as kp

pytestmark = [pytest.mark.usefixtures("restored_process"), pytest.mark.integration]


def results(model, inputs, training):
    """The outputs, and the gradients of a random mixture of them and of the penalties."""
    with tf.GradientTape() as tape:
        outputs = tf.cast(keras.tree.flatten(model(inputs, training=training))[0], "float32")
        mixture = np.random.default_rng(1).standard_normal(outputs.shape)
        loss = tf.reduce_sum(outputs * mixture) + sum(tf.cast(x, "float32") for x in model.losses)
    gradients = tape.gradient(loss, [weight.value for weight in model.trainable_weights])
    return outputs.numpy(), np.concatenate([np.ravel(tf.convert_to_tensor(g)) for g in gradients])


def assert_equivalent(model, fast, inputs, training=True, tolerance=1e-4):
    start, found = model.get_weights(), []
    for one in (model, fast):
        one.set_weights(start)
        found.append([*results(one, inputs, training), np.concatenate(model.get_weights(), None)])
    for expected, actual in zip(*found, strict=True):
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


def kinds(model):
    found = set()
    for layer in model.layers:
        found |= kinds(layer) if isinstance(layer, keras.Model) else {type(layer)}
    return found


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, "float32")


def convolutional():
    return keras.Sequential(
        [
            keras.Input((23, 3)),
            layers.Conv1D(5, 15, padding="causal", kernel_regularizer=lambda w: tf.reduce_sum(w)),
            layers.BatchNormalization(),
            layers.Conv1D(4, 3, strides=2, activation=lambda x: x * x, activity_regularizer="l2"),
            layers.Dense(2),
        ]
    )


def nested():
    shared = layers.Conv2D(3, 3, padding="same", name="shared")
    inner = keras.Sequential([shared, layers.BatchNormalization(name="norm")], name="inner")
    left, right = keras.Input((9, 7, 3), name="left"), keras.Input((9, 7, 3), name="right")
    x = shared(left) * 2 + inner(right, training=False) + inner(left)
    x = layers.AveragePooling2D(2)(layers.MaxPooling2D(2)(x))
    return keras.Model({"left": left, "right": right}, {"out": layers.Dense(2)(x)})


PAIR = {"left": normal(2, 9, 7, 3), "right": normal(2, 9, 7, 3)[::-1] + 1}


@pytest.mark.parametrize("name", ["ResNet50", "MobileNetV2", "EfficientNetB0"])
def test_keras_applications(name):
    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(
        weights=None, input_shape=(33, 33, 3), include_top=False
    )
    fast = kp.accelerate(model)
    assert not kinds(fast) & {layers.Conv2D, layers.BatchNormalization, layers.MaxPooling2D}
    # Without batch statistics, which would magnify rounding. These keep the signal alive.
    for weight in model.weights:
        if weight.name == "beta":
            weight.assign(np.full(weight.shape, 0.1))
    assert_equivalent(model, fast, normal(2, 33, 33, 3), training=False, tolerance=1e-3)


@pytest.mark.parametrize(("policy", "tolerance"), [("float32", 1e-4), ("mixed_float16", 2e-2)])
def test_a_model_keeps_its_own_precision_functions_and_penalties(policy, tolerance):
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    model = convolutional()
    keras.config.set_dtype_policy("mixed_bfloat16")
    fast = kp.accelerate(model)
    assert kinds(fast) == {kp.layers.Conv1D, kp.layers.BatchNormalization, layers.Dense}
    assert keras.config.dtype_policy().name == "mixed_bfloat16"
    assert_equivalent(model, fast, normal(4, 23, 3), tolerance=tolerance)


def test_attention_keeps_its_mask(capsys):
    ids = keras.Input((6,), dtype="int32")
    x = layers.BatchNormalization()(layers.Embedding(9, 8, mask_zero=True)(ids))
    model = keras.Model(ids, layers.LayerNormalization()(layers.MultiHeadAttention(2, 4)(x, x)))
    inputs = np.array([[1, 2, 3, 0, 0, 0], [4, 5, 6, 7, 8, 0]])
    fast = kp.accelerate(model)
    np.testing.assert_allclose(fast(inputs, training=True), model(inputs, training=True), atol=1e-4)
    assert "leaves these" not in capsys.readouterr().err
    assert_equivalent(model, fast, inputs)


def test_shared_layers_stay_shared_across_nested_models():
    model = nested()
    fast = kp.accelerate(model)
    assert type(fast.get_layer("shared")) is kp.layers.Conv2D
    assert fast.get_layer("shared") is fast.get_layer("inner").get_layer("shared")
    assert list(map(id, fast.weights)) == list(map(id, model.weights))
    assert_equivalent(model, fast, PAIR)


def test_frozen_parts_stay_frozen_and_can_be_unfrozen():
    base = nested()
    base.trainable = False
    base.get_layer("shared").trainable = True
    base.get_layer("shared").bias.trainable = False
    inputs = {name: keras.Input((9, 7, 3), name=name) for name in PAIR}
    model = keras.Model(inputs, layers.Conv2D(2, 1)(base(inputs)["out"]))
    flags = [weight.trainable for weight in model.weights]
    fast = kp.accelerate(model)
    assert [weight.trainable for weight in model.weights] == flags
    assert list(map(id, fast.trainable_weights)) == list(map(id, model.trainable_weights))
    for one in (base, fast.get_layer(base.name)):
        assert [one.get_layer(name).trainable for name in ("shared", "inner")] == [True, False]
    assert_equivalent(model, fast, PAIR)
    fast.get_layer(base.name).trainable = True
    still_frozen = [weight.name for weight in fast.non_trainable_weights]
    assert still_frozen == ["bias", "moving_mean", "moving_variance"]


def test_it_trains_as_the_original_does_and_the_files_open_in_both(tmp_path):
    def create():
        inner = keras.Sequential([layers.Conv1D(4, 3), layers.BatchNormalization()])
        inputs = keras.Input((5, 3))
        return keras.Model(inputs, layers.Conv1D(2, 3)(inner(inputs)))

    model, twin, inputs = create(), create(), normal(4, 5, 3)
    model.compile("adam", "mae")
    fast = kp.accelerate(model)
    assert not fast.compiled
    fast.save_weights(tmp_path / "fast.weights.h5")
    twin.load_weights(tmp_path / "fast.weights.h5")
    for one in (fast, twin):
        one.compile("sgd", "mse")
        one.fit(inputs, normal(4, 1, 2), epochs=3, verbose=0)
    model.save(tmp_path / "stock.keras")
    fast.save(tmp_path / "fast.keras")
    stock = keras.saving.load_model(tmp_path / "stock.keras", compile=False)
    assert layers.Conv1D in kinds(stock)
    for one in (stock, kp.load_model(tmp_path / "fast.keras")):
        np.testing.assert_allclose(one(inputs), twin(inputs), atol=1e-5)


def test_a_model_that_is_not_built_yet_still_shares_its_weights():
    model = keras.Sequential([layers.Conv1D(2, 3, name="first"), layers.Dense(1)])
    fast = kp.accelerate(model)
    np.testing.assert_array_equal(fast(normal(1, 5, 3)), model(normal(1, 5, 3)))


def test_a_layer_that_a_wrapper_holds_too_stays_one_layer():
    shared, inputs = layers.Conv1D(3, 1, name="shared"), keras.Input((5, 3))
    wrapped = layers.TimeDistributed(shared)(layers.Reshape((1, 5, 3))(shared(inputs)))
    fast = kp.accelerate(keras.Model(inputs, layers.Conv2D(2, 1, name="own")(wrapped)))
    assert fast.get_layer("shared") is shared
    assert type(fast.get_layer("own")) is kp.layers.Conv2D
    assert "call" in vars(shared)


class Block(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.parts = [layers.Conv1D(8, 3, padding="causal"), layers.BatchNormalization()]
        self.attention, self.norm = layers.MultiHeadAttention(2, 4), layers.LayerNormalization()

    def call(self, x):
        x = self.parts[1](self.parts[0](x))
        return self.norm(x + self.attention(x, x))


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.block, self.head = Block(), layers.Dense(2)

    def call(self, x):
        return self.head(self.block(x))


def op_types(model, inputs):
    graph = tf.function(lambda: model(inputs, training=True)).get_concrete_function().graph
    return {op.type for op in graph.get_operations()}


def test_it_reaches_inside_a_subclassed_model_which_still_saves_as_stock(tmp_path):
    model, stock, inputs = Subclassed(), Subclassed(), normal(3, 6, 4)
    stock(inputs), model(inputs)
    model.save(tmp_path / "before.keras")
    assert kp.accelerate(model) is model
    assert "FusedBatchNormV3" in op_types(model, inputs) - op_types(stock, inputs)
    assert "Einsum" in op_types(stock, inputs) - op_types(model, inputs)
    assert_equivalent(stock, model, inputs)
    model.save(tmp_path / "after.keras")
    assert b"kerasperf" not in zipfile.ZipFile(tmp_path / "after.keras").read("config.json")
    stock.load_weights(tmp_path / "after.keras")
    np.testing.assert_allclose(stock(inputs), model(inputs), atol=1e-5)


def test_the_original_of_a_functional_model_is_not_touched():
    x = inputs = keras.Input((6, 4))
    x = layers.MultiHeadAttention(2, 4, kernel_regularizer=lambda w: tf.reduce_sum(w))(x, x)
    model = keras.Model(inputs, layers.LayerNormalization()(layers.Dense(3)(x)))
    before = op_types(model, normal(2, 6, 4))
    fast = kp.accelerate(kp.accelerate(model))
    assert op_types(model, normal(2, 6, 4)) == before != op_types(fast, normal(2, 6, 4))
    assert list(map(id, fast.weights)) == list(map(id, model.weights))
    assert_equivalent(model, fast, normal(2, 6, 4))


def test_a_layer_with_lora_or_a_call_of_its_own_keeps_it():
    adapted, patched = layers.Dense(4, lora_rank=2), layers.Dense(2)
    model = keras.Sequential([keras.Input((5, 3)), adapted, patched])
    adapted.lora_kernel_b.assign(normal(2, 4))
    patched.call = lambda inputs, training=None: 2 * layers.Dense.call(patched, inputs)
    expected = results(model, normal(2, 5, 3), True)
    found = results(kp.accelerate(model), normal(2, 5, 3), True)
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5)


def test_a_sparse_input_stays_sparse():
    model = keras.Sequential([keras.Input((9,), sparse=True), layers.Dense(1)])
    fast, rows = kp.accelerate(model), tf.sparse.from_dense(normal(2, 9))
    assert fast.inputs[0].sparse
    np.testing.assert_allclose(fast(rows), model(rows))


def test_what_is_left_is_listed(capsys):
    class Doubled(layers.Conv2D):
        def call(self, inputs):
            return 2 * super().call(inputs)

    class OwnStep(keras.Sequential):
        pass

    left = [
        Doubled(4, 1, name="doubled"),
        layers.Conv2D(4, 1, groups=2, name="grouped"),
        layers.SeparableConv2D(4, 1, name="separable"),
        OwnStep([layers.Conv2DTranspose(4, 1, name="inner")]),
    ]
    model = keras.Sequential([keras.Input((3, 3, 2)), *left, layers.ReLU(name="plain")])
    assert kp.accelerate(model).layers[2:4] == left[2:]
    said = capsys.readouterr().err
    assert (
        all(f"{name} (" in said for name in ("doubled", "grouped", "separable", "inner"))
        and "plain" not in said
    )
    assert kp.accelerate(left[-1]) is left[-1]
    with pytest.raises(kp.InputError, match="must be a Keras model. Received: Doubled"):
        kp.accelerate(left[0])
