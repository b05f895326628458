import keras
import numpy as np
import pytest
import tensorflow as tf

import kerasperf as kp
from kerasperf import InputError
from kerasperf.models.transformer import Transformer
from kerasperf.models.transformer_loss import TokenCrossentropy
from kerasperf.optimizers.lazy_adam import LazyAdam

SOURCE = np.array([[2, 7, 9, 4, 1], [2, 5, 1, 0, 0], [0, 0, 0, 0, 0]], "int32")
TARGET = np.array([[2, 8, 1, 0], [2, 6, 10, 1], [0, 0, 0, 0]], "int32")


def small(**arguments):
    keras.utils.set_random_seed(0)
    shape = {"vocabulary_size": 11, "width": 12, "hidden_width": 20, "heads": 3, "depth": 1}
    return Transformer(**shape | arguments)


def gradients(model, training=False):
    with tf.GradientTape() as tape:
        loss = TokenCrossentropy()(TARGET, model((SOURCE, TARGET), training=training))
    return loss, tape.gradient(loss, model.trainable_variables)


def reference(model, source, target):
    """The architecture in NumPy, for one sentence without padding."""
    width = model.width

    def norm(x, layer):
        unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return unit * layer.gamma.numpy() + layer.beta.numpy()

    def add_positions(x):
        rates = 10000 ** (-np.arange(width // 2) / (width // 2 - 1))
        angles = np.outer(np.arange(len(x)), rates)
        return x * np.sqrt(width) + np.hstack([np.sin(angles), np.cos(angles)])

    def attend(q, k, v, layer, causal=False):
        heads = []
        for part in np.split(np.arange(width), model.heads):
            weights = np.exp(q[:, part] @ k[:, part].T / np.sqrt(len(part)))
            weights = np.tril(weights) if causal else weights
            heads.append(weights / weights.sum(-1, keepdims=True) @ v[:, part])
        return np.hstack(heads) @ layer.output_kernel.numpy()

    def run(x, block, memory=None):
        q, k, v = np.hsplit(norm(x, block.attention_norm) @ block.attention.kernel.numpy(), 3)
        x = x + attend(q, k, v, block.attention, causal=memory is not None)
        if memory is not None:
            layer = block.source_attention
            k, v = np.hsplit(memory @ layer.memory_kernel.numpy(), 2)
            x = x + attend(norm(x, block.source_norm) @ layer.query_kernel.numpy(), k, v, layer)
        w1, b1, w2, b2 = block.feed_forward.get_weights()
        return x + np.maximum(norm(x, block.feed_forward_norm) @ w1 + b1, 0) @ w2 + b2

    roles = {"all": (0, 0, 0), "embeddings": (0, 0, 1), "none": (0, 1, 2)}[model.sharing]
    of_source, of_target, projection = (model.tables[i].table.numpy() for i in roles)
    x = add_positions(of_source[source])
    for block in model.encoder:
        x = run(x, block)
    y = add_positions(np.vstack([np.zeros(width), of_target[target[:-1]]]))
    for block in model.decoder:
        y = run(y, block, norm(x, model.encoder_norm))
    return norm(y, model.decoder_norm) @ projection.T


@pytest.mark.parametrize("sharing", ["all", "embeddings", "none"])
def test_each_sentence_of_a_padded_batch_matches_numpy_on_it_alone(sharing):
    model = small(sharing=sharing, depth=2)
    chance = np.random.default_rng(0)
    model.set_weights([w + chance.normal(0, 0.1, w.shape) for w in model.get_weights()])
    logits = model((SOURCE, TARGET)).numpy()
    for row in range(2):
        source, target = np.trim_zeros(SOURCE[row]), np.trim_zeros(TARGET[row])
        expected = reference(model, source, target)
        np.testing.assert_allclose(logits[row, : len(target)], expected, atol=2e-5)


def test_an_empty_source_does_not_depend_on_its_padding():
    model = small()
    short, long = (model((np.zeros((1, n), "int32"), TARGET[:1])) for n in (1, 9))
    np.testing.assert_allclose(short, long, atol=1e-6)


@pytest.mark.parametrize(
    "sharing, tables, sparse", [("all", 1, 0), ("embeddings", 2, 1), ("none", 3, 2)]
)
def test_sharing_sets_the_tables_and_which_gradients_are_sparse(sharing, tables, sparse):
    model = small(sharing=sharing, dtype="mixed_float16")
    d, f = 12, 20
    blocks = (4 * d * d + 2 * d * f + f + 5 * d) + (8 * d * d + 2 * d * f + f + 7 * d)
    assert model.count_params() == tables * 11 * d + blocks + 4 * d
    _, found = gradients(model)
    assert all(gradient is not None for gradient in found)
    assert sum(isinstance(gradient, tf.IndexedSlices) for gradient in found) == sparse


@pytest.mark.parametrize("policy, tolerance", [("mixed_float16", 0.01), ("mixed_bfloat16", 0.1)])
def test_low_precision_gradients_are_near_float32(policy, tolerance):
    model = small(dtype=policy)
    assert model((SOURCE, TARGET)).dtype == policy.removeprefix("mixed_")
    low, exact = (np.concatenate(list(map(np.ravel, gradients(m)[1]))) for m in (model, small()))
    assert np.linalg.norm(low - exact) < tolerance * np.linalg.norm(exact)


def test_float16_is_finite_with_large_activations_and_an_empty_row():
    model = small(dtype="mixed_float16")
    for variable in model.weights:
        if variable.name in ("table", "kernel", "query_kernel", "memory_kernel"):
            variable.assign(variable * 500)  # squares and scores pass 65504
    loss, found = gradients(model, training=True)
    assert np.isfinite(model((SOURCE, TARGET))).all() and np.isfinite(loss)
    assert all(np.isfinite(gradient).all() for gradient in found)


def test_learns_under_xla_with_unknown_shapes_and_the_saved_model_agrees(tmp_path):
    model = small(sharing="embeddings", dtype="mixed_float16")
    kp.compile(model, LazyAdam(0.02), TokenCrossentropy(), loss_scale=128)
    batch = ((SOURCE, TARGET), TARGET)
    spec = keras.tree.map_structure(lambda _: tf.TensorSpec((None, None), "int32"), batch)
    step = tf.function(model.train_step, input_signature=[spec], jit_compile=True, autograph=False)
    losses = []
    for _ in range(30):
        model.reset_metrics()
        losses.append(float(step(batch)["loss"]))
    assert losses[-1] < losses[0] / 3

    model.save(tmp_path / "model.keras")
    loaded = kp.load_model(tmp_path / "model.keras")
    assert loaded.get_config() == model.get_config()
    np.testing.assert_array_equal(loaded((SOURCE, TARGET)), model((SOURCE, TARGET)))


def test_takes_symbolic_inputs():
    inputs = [keras.Input((None,), dtype="int32"), keras.Input((4,), dtype="int32")]
    assert small()(inputs).shape == (None, 4, 11)


@pytest.mark.parametrize(
    "arguments", [{"sharing": "embedding"}, {"heads": 5}, {"relu_dropout": 1}, {"depth": 0}]
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        small(**arguments)


def test_sentences_that_share_a_row_get_what_they_would_alone():
    model = small(depth=2)
    source, target = ([np.r_[ids[ids > 0], 0]] for ids in (SOURCE, TARGET))
    numbers = [[1] * 5 + [2] * 3 + [0]], [[1] * 3 + [2] * 4 + [0]]
    packed = tuple(np.array(part, "int32") for part in (source, target, *numbers))
    with tf.GradientTape() as tape:
        logits = model(packed)
        loss = TokenCrossentropy()(packed[1], logits)
    np.testing.assert_allclose(logits[0, :7], model((SOURCE, TARGET))[TARGET > 0], atol=1e-5)
    found = tape.gradient(loss, model.trainable_variables)
    for actual, wanted in zip(found, gradients(model)[1], strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5)
