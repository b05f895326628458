import keras
import numpy as np
import pytest

from kerasperf import layers


@pytest.mark.parametrize("kind", ["MaxPooling2D", "AveragePooling2D"])
@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("precision", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_matches_keras(assert_matches, kind, data_format, precision):
    fast = getattr(layers, kind)(3, 2, "same", data_format, dtype=precision)
    stock = getattr(keras.layers, kind)(3, 2, "same", data_format)
    assert_matches(fast, stock, (2, 7, 8, 5), "batch")


@pytest.mark.parametrize("kind", ["MaxPooling2D", "AveragePooling2D"])
@pytest.mark.parametrize(("device", "inside"), [("CPU", "float32"), ("GPU", "float16")])
def test_float16_is_widened_only_on_a_cpu(training_ops, use_device, kind, device, inside):
    use_device(device)
    ops = training_ops(getattr(layers, kind)(2, dtype="mixed_float16"), (2, 4, 4, 3))
    assert [op.outputs[0].dtype.name for op in ops if "Pool" in op.type] == [inside] * 2


@pytest.mark.parametrize("device", ["CPU", "GPU"])
def test_a_margin_never_wins_the_maximum(use_device, device):
    use_device(device)
    x = -np.arange(1, 17, dtype="float32").reshape(1, 4, 4, 1)
    layer = layers.MaxPooling2D(3, 2, margin=1)
    np.testing.assert_array_equal(layer(x)[0, :, :, 0], [[-1, -2], [-5, -6]])
    assert layer.compute_output_shape((None, 4, None, 1)) == (None, 2, None, 1)


def test_an_average_of_large_float16_values_is_finite():
    y = layers.AveragePooling2D(3, dtype="mixed_float16")(np.full((1, 3, 3, 1), 60000.0))
    assert y.numpy().item() == 60000
