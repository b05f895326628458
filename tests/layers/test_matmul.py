import numpy as np
import pytest
import tensorflow as tf

from kerasperf.layers.matmul import matmul, project, score_rows


@pytest.mark.parametrize(
    "device, dtype, inside",
    [
        (("CPU",), "float16", "float32"),
        (("CPU",), "bfloat16", "float32"),
        (("GPU", "float16"), "float16", "float16"),
        (("GPU",), "bfloat16", "bfloat16"),
    ],
)
def test_a_cpu_without_units_widens_and_a_gpu_never(use_device, device, dtype, inside):
    use_device(*device)
    spec = tf.TensorSpec((3, 3), dtype)
    graph = tf.function(lambda a, b: matmul(a, b)).get_concrete_function(spec, spec).graph
    (product,) = [op for op in graph.get_operations() if "MatMul" in op.type]
    assert product.outputs[0].dtype == inside
    assert graph.outputs[0].dtype == dtype


@pytest.mark.parametrize("transpose", [False, True])
def test_project_matches_numpy_on_rounded_operands(use_device, transpose):
    use_device("CPU")
    chance = np.random.default_rng(0)
    inputs = chance.normal(size=(2, 3, 7)).astype("float16")
    kernel = chance.normal(size=(7, 5)).astype("float32")
    outputs = project(tf.constant(inputs), kernel.T if transpose else kernel, transpose=transpose)
    exact = inputs.astype("float64") @ kernel.astype("float16").astype("float64")
    np.testing.assert_array_equal(outputs, exact.astype("float16"))


@pytest.mark.parametrize("xla", [False, True])
def test_a_widened_gradient_overflows_where_float16_would(use_device, xla):
    use_device("CPU")

    @tf.function(jit_compile=xla)
    def gradient(inputs, kernel):
        with tf.GradientTape() as tape:
            tape.watch(kernel)
            total = tf.reduce_sum(tf.cast(project(inputs, kernel), "float32"))
        return tape.gradient(total, kernel)

    inputs = tf.constant([[3e4, 4e4], [3e4, 4e4]], "float16")
    assert gradient(inputs, tf.fill((2, 1), 0.1)).numpy().ravel().tolist() == [6e4, np.inf]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("device", ["CPU", "GPU"])
def test_only_a_cpu_tells_few_rows_from_many(use_device, device, dtype):
    use_device(device)
    chance = np.random.default_rng(0)
    table = chance.integers(-4, 5, (9, 5)).astype("float32")  # sums that every type holds
    spec = tf.TensorSpec((None, 5), dtype)
    score = tf.function(lambda rows: score_rows(rows, table)).get_concrete_function(spec)
    assert any("If" in op.type for op in score.graph.get_operations()) == (device == "CPU")
    for count in (3, 101):
        rows = chance.integers(-4, 5, (count, 5)).astype("float32")
        np.testing.assert_array_equal(
            tf.cast(score(tf.cast(rows, dtype)), "float32"), rows @ table.T
        )


def test_few_rows_and_many_score_alike():
    chance = np.random.default_rng(0)
    table = chance.normal(size=(9, 5)).astype("float32")
    spec = tf.TensorSpec((None, 5))
    score = tf.function(lambda rows: score_rows(rows, table), input_signature=[spec])
    for count in (3, 100):
        rows = chance.normal(size=(count, 5)).astype("float32")
        np.testing.assert_allclose(score(rows), rows @ table.T, atol=1e-5)
