import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, strategies as st

from kerasperf import InputError, layers
from kerasperf.layers.cpu import kernel_gradient
from kerasperf.runtime import devices

# Route: the layer's arguments, an input shape, and the op that tells this route from the others.
ROUTES = {
    "pointwise": ({"filters": 7, "kernel_size": 1}, (3, 5, 9, 6), "MatMul"),
    "winograd": (
        {"filters": 130, "kernel_size": 3, "padding": "same"},
        (3, 7, 10, 128),
        "BatchMatMulV2",
    ),
    "windows": (
        {"filters": 128, "kernel_size": 3, "strides": 2, "padding": "same"},
        (3, 8, 11, 33),
        "GatherV2",
    ),
    "wide": ({"filters": 5, "kernel_size": (2, 15), "padding": "same"}, (2, 4, 19, 3), "GatherV2"),
    "toom_cook": (
        {"filters": 257, "kernel_size": 11, "padding": "same"},
        (3, 13, 259),
        "UnsortedSegmentSum",
    ),
    "direct": ({"filters": 5, "kernel_size": (3, 2)}, (3, 7, 9, 4), "Conv2DBackpropFilter"),
}
every_route = pytest.mark.parametrize("route", ROUTES)


def pair(route, **options):
    """The route's fast layer, and Keras's in float32."""
    arguments, shape, _ = ROUTES[route]
    fast, stock = (getattr(home, f"Conv{len(shape) - 2}D") for home in (layers, keras.layers))
    return fast(**arguments, **options), stock(**arguments, **options | {"dtype": None})


@every_route
@pytest.mark.parametrize(
    ("precision", "mode"),
    [
        ("float32", "eager"),
        ("float32", "batch"),
        ("float32", "dynamic"),
        ("float32", "xla"),
        ("mixed_float16", "batch"),
        ("mixed_bfloat16", "batch"),
    ],
)
def test_each_route_matches_keras(assert_matches, route, precision, mode):
    assert_matches(*pair(route, dtype=precision), ROUTES[route][1], mode)


@pytest.mark.parametrize("route", ["windows", "direct"])
@pytest.mark.parametrize("mode", ["static", "batch"])
def test_one_image_matches_keras(assert_matches, use_device, route, mode):
    use_device("CPU")
    arguments, (_, *image), _ = ROUTES[route]
    assert_matches(layers.Conv2D(**arguments), keras.layers.Conv2D(**arguments), (1, *image), mode)


@pytest.mark.parametrize(("units", "kind"), [((), "Conv3D"), (("bfloat16",), "Conv2D")])
def test_one_image_gets_a_third_axis_only_without_bfloat16_units(
    training_ops, use_device, units, kind
):
    use_device("CPU", *units)
    ops = training_ops(layers.Conv2D(5, 3), (1, 7, 9, 4))
    assert [op.type for op in ops if op.type in ("Conv2D", "Conv3D")] == [kind]


@pytest.mark.parametrize("avx512", [False, True])
def test_winograd_takes_64_channels_only_without_avx512(
    assert_matches, training_ops, monkeypatch, avx512
):
    monkeypatch.setattr(devices, "has_avx512", lambda: avx512)
    arguments, shape = {"filters": 65, "kernel_size": 3, "padding": "same"}, (3, 7, 11, 64)
    kinds = {op.type for op in training_ops(layers.Conv2D(**arguments), shape)}
    assert ("Conv2D" in kinds) == avx512
    assert_matches(layers.Conv2D(**arguments), keras.layers.Conv2D(**arguments), shape)


@every_route
def test_each_case_takes_its_route_on_a_cpu_and_none_on_a_gpu(training_ops, use_device, route):
    _, shape, mark = ROUTES[route]
    kinds = {op.type for op in training_ops(pair(route)[0], shape)}
    assert mark in kinds
    assert ("Conv2DBackpropFilter" in kinds) == (route == "direct")

    use_device("GPU", "float16")
    keras.config.set_dtype_policy("mixed_float16")
    ours, stock = (
        [(op.type, [output.dtype for output in op.outputs]) for op in training_ops(layer, shape)]
        for layer in pair(route)
    )
    assert ours == stock


@every_route
def test_bfloat16_is_widened_without_its_units(assert_matches, training_ops, use_device, route):
    use_device("CPU")
    _, shape, mark = ROUTES[route]
    ops = training_ops(pair(route, dtype="mixed_bfloat16")[0], shape)
    assert {op.outputs[0].dtype.name for op in ops if op.type == mark} - {"int32"} == {"float32"}
    assert_matches(*pair(route, dtype="mixed_bfloat16"), shape)


@every_route
@pytest.mark.parametrize("place", ["nowhere", "output", "input gradient", "kernel gradient"])
def test_float16_overflows_where_it_would_on_a_gpu(route, place):
    shape = ROUTES[route][1]
    x, kernel, upstream = {
        "nowhere": (1, 1, 1),
        "output": (300, 300, 1e-3),
        "input gradient": (1e-3, 300, 300),
        "kernel gradient": (300, 1e-3, 300),
    }[place]
    initializer = keras.initializers.Constant(kernel)
    layer, _ = pair(route, kernel_initializer=initializer, dtype="mixed_float16")
    layer.build(shape)

    @tf.function(autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
        return y, *tape.gradient(y, [x, layer.kernel], upstream * tf.ones_like(y))

    found = step(tf.fill(shape, float(x)))
    named = zip(["output", "input gradient", "kernel gradient"], found, strict=True)
    assert {name for name, tensor in named if not np.isfinite(tensor).all()} == {place} - {
        "nowhere"
    }


@every_route
def test_second_derivatives_match_keras(route):
    x = tf.constant(np.random.default_rng(0).standard_normal(ROUTES[route][1], "float32"))
    found = []
    for layer in pair(route, kernel_initializer=keras.initializers.GlorotNormal(seed=1)):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = tf.tanh(layer(x))
            penalty = tf.reduce_sum(inner.gradient(y, x) ** 2)
        found.append(outer.gradient(penalty, layer.kernel).numpy())
    np.testing.assert_allclose(*found, atol=1e-4 * abs(found[1]).max())


@given(
    height=st.integers(6, 13),
    width=st.integers(6, 13),
    padding=st.sampled_from(["same", "valid"]),
    dilation=st.sampled_from([1, 1, 2]),
)
def test_winograd_at_any_size(assert_matches, height, width, padding, dilation):
    arguments = {"padding": padding, "dilation_rate": dilation, "use_bias": False}
    fast, stock = layers.Conv2D(128, 3, **arguments), keras.layers.Conv2D(128, 3, **arguments)
    assert_matches(fast, stock, (2, height, width, 128))


@given(
    width=st.sampled_from([1, 2, 5, 14, 15, 20]),
    length=st.integers(41, 50),
    step=st.sampled_from([{}, {"strides": 2}, {"strides": 3}, {"dilation_rate": 2}]),
    padding=st.sampled_from(["same", "valid", "causal"]),
    mode=st.sampled_from(["eager", "dynamic"]),
)
def test_conv1d_matches_keras(assert_matches, width, length, step, padding, mode):
    arguments = {"padding": padding, "activation": "leaky_relu", **step}
    fast, stock = layers.Conv1D(4, width, **arguments), keras.layers.Conv1D(4, width, **arguments)
    assert_matches(fast, stock, (2, length, 3), mode)


@given(
    width=st.integers(9, 21),
    more=st.integers(0, 8),
    batch=st.integers(1, 2),
    padding=st.sampled_from(["same", "valid", "causal"]),
    dilation=st.sampled_from([1, 1, 2]),
    mode=st.sampled_from(["eager", "eager", "dynamic"]),
)
def test_toom_cook_at_any_size(assert_matches, width, more, batch, padding, dilation, mode):
    """Against NumPy's windows: Keras's own layer would run oneDNN's reference loops."""

    class Windows(keras.layers.Conv1D):
        def call(self, x):
            span = dilation * (width - 1)
            before = {"same": span // 2, "valid": 0, "causal": span}[padding]
            x = tf.pad(x, [[0, 0], [before, (span - before) * (padding != "valid")], [0, 0]])
            frames = np.lib.stride_tricks.sliding_window_view(np.arange(x.shape[1]), span + 1)
            return tf.tensordot(tf.gather(x, frames[:, ::dilation], axis=1), self.kernel.value, 2)

    arguments = {"padding": padding, "dilation_rate": dilation, "use_bias": False}
    length = 1 + more + dilation * (width - 1) * (padding == "valid")
    fast, plain = (kind(256, width, **arguments) for kind in (layers.Conv1D, Windows))
    assert_matches(fast, plain, (batch, length, 256), mode)


@pytest.mark.parametrize(
    "arguments",
    [
        {"kernel_size": 3, "dilation_rate": (1, 2)},
        {"kernel_size": 3, "dilation_rate": 2},
        {"kernel_size": 1, "strides": 2},
    ],
)
def test_dilation_and_strides_at_an_unknown_size(assert_matches, arguments):
    arguments = {"filters": 128, "padding": "same", **arguments}
    fast, stock = layers.Conv2D(**arguments), keras.layers.Conv2D(**arguments)
    assert_matches(fast, stock, (2, 7, 8, 32), "dynamic")


@pytest.mark.parametrize("mode", ["batch", "xla"])
def test_windows_are_cut_in_parts_of_bounded_size(assert_matches, monkeypatch, mode):
    monkeypatch.setattr(kernel_gradient, "WINDOW_BYTES", 4000)
    assert_matches(layers.Conv1D(4, 25), keras.layers.Conv1D(4, 25), (3, 61, 3), mode)

    sizes, gather = [], tf.gather
    monkeypatch.setattr(tf, "gather", lambda *args: sizes.append(gather(*args)) or sizes[-1])
    assert_matches(layers.Conv1D(4, 25), keras.layers.Conv1D(4, 25), (3, 61, 3))
    assert len(sizes) > 1
    assert max(windows.numpy().nbytes for windows in sizes) <= 4000


@pytest.mark.parametrize(
    ("kind", "arguments", "shape"),
    [
        ("Conv2D", {"data_format": "channels_first", "strides": (1, 2)}, (2, 3, 7, 9)),
        ("Conv1D", {"data_format": "channels_first", "padding": "causal"}, (2, 3, 9)),
        ("Conv2D", {"dilation_rate": (2, 3), "padding": "same"}, (2, 7, 9, 3)),
        ("Conv2D", {"groups": 2}, (2, 5, 5, 4)),
        ("Conv2D", {"lora_rank": 2}, (2, 5, 5, 4)),
    ],
)
def test_other_options_match_keras(kind, arguments, shape):
    x = np.random.default_rng(0).standard_normal(shape, "float32")
    fast, stock = (getattr(home, kind)(6, 3, **arguments) for home in (layers, keras.layers))
    fast.build(shape)
    stock.build(shape)
    stock.set_weights([weight + 0.1 for weight in stock.get_weights()])
    fast.set_weights(stock.get_weights())
    np.testing.assert_allclose(fast(x), stock(x), atol=1e-5)
    assert fast.get_config() | {"name": ""} == stock.get_config() | {"name": ""}


@pytest.mark.parametrize("device", ["CPU", "GPU"])
def test_a_margin_is_zero_padding(assert_matches, use_device, device):
    use_device(device)
    stock = keras.Sequential([keras.layers.ZeroPadding2D(3), keras.layers.Conv2D(4, 7, 2)])
    assert_matches(layers.Conv2D(4, 7, 2, margin=3), stock, (2, 10, 13, 3))


def test_a_margin_is_checked():
    with pytest.raises(InputError, match="`margin` needs padding"):
        layers.Conv2D(4, 3, padding="same", margin=1)
    with pytest.raises(InputError, match="`margin` must be a whole number"):
        layers.Conv2D(4, 3, margin=-1)


@every_route
def test_a_frozen_layer_works_out_no_gradient_of_its_kernel(route):
    def products_for_the_input_gradient(is_trainable):
        layer, shape = pair(route, trainable=is_trainable)[0], ROUTES[route][1]
        layer.build(shape)

        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer(x)
            return tape.gradient(y, [x, *layer.trainable_weights])

        graph = tf.function(step).get_concrete_function(tf.TensorSpec(shape)).graph
        names = [output.op.name for output in graph.outputs]
        needed = tf.compat.v1.graph_util.extract_sub_graph(graph.as_graph_def(), names)
        return sum("MatMul" in node.op or "Backprop" in node.op for node in needed.node)

    assert products_for_the_input_gradient(False) < products_for_the_input_gradient(True)
