import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from kerasperf.layers.matmul import matmul, project, score_rows
from kerasperf.runtime import settings
from kerasperf.runtime.devices import Device

PLAIN_CPU = Device("CPU", "plain", ())


@pytest.fixture
def use(monkeypatch):
    def use(device):
        chosen = dataclasses.replace(settings.current(), device=device)
        monkeypatch.setattr(settings, "current", lambda: chosen)

    return use


@pytest.mark.parametrize(
    "device, dtype, inside",
    [
        (PLAIN_CPU, "float16", "float32"),
        (PLAIN_CPU, "bfloat16", "float32"),
        (Device("GPU", "with units", ("float16",)), "float16", "float16"),
        (Device("GPU", "old", ()), "bfloat16", "bfloat16"),
    ],
)
def test_a_cpu_without_units_widens_and_a_gpu_never(use, device, dtype, inside):
    use(device)
    spec = tf.TensorSpec((3, 3), dtype)
    graph = tf.function(lambda a, b: matmul(a, b)).get_concrete_function(spec, spec).graph
    (product,) = [op for op in graph.get_operations() if "MatMul" in op.type]
    assert product.outputs[0].dtype == inside
    assert graph.outputs[0].dtype == dtype


@pytest.mark.parametrize("transpose", [False, True])
def test_project_matches_numpy_on_rounded_operands(use, transpose):
    use(PLAIN_CPU)
    chance = np.random.default_rng(0)
    inputs = chance.normal(size=(2, 3, 7)).astype("float16")
    kernel = chance.normal(size=(7, 5)).astype("float32")
    outputs = project(tf.constant(inputs), kernel.T if transpose else kernel, transpose=transpose)
    exact = inputs.astype("float64") @ kernel.astype("float16").astype("float64")
    np.testing.assert_array_equal(outputs, exact.astype("float16"))


@pytest.mark.parametrize("xla", [False, True])
def test_a_widened_gradient_overflows_where_float16_would(use, xla):
    use(PLAIN_CPU)

    @tf.function(jit_compile=xla)
    def gradient(inputs, kernel):
        with tf.GradientTape() as tape:
            tape.watch(kernel)
            total = tf.reduce_sum(tf.cast(project(inputs, kernel), "float32"))
        return tape.gradient(total, kernel)

    inputs = tf.constant([[3e4, 4e4], [3e4, 4e4]], "float16")
    assert gradient(inputs, tf.fill((2, 1), 0.1)).numpy().ravel().tolist() == [6e4, np.inf]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("device", [PLAIN_CPU, Device("GPU", "any", ())], ids=["CPU", "GPU"])
def test_few_rows_and_many_score_alike_and_only_a_cpu_tells_them_apart(use, device, dtype):
    use(device)
    chance = np.random.default_rng(0)
    table = chance.integers(-4, 5, (9, 5)).astype("float32")  # sums that every type holds
    spec = tf.TensorSpec((None, 5), dtype)
    score = tf.function(lambda rows: score_rows(rows, table)).get_concrete_function(spec)
    assert any("If" in op.type for op in score.graph.get_operations()) != device.is_gpu
    for count in (3, 101):
        rows = chance.integers(-4, 5, (count, 5)).astype("float32")
        np.testing.assert_array_equal(
            tf.cast(score(tf.cast(rows, dtype)), "float32"), rows @ table.T
        )
