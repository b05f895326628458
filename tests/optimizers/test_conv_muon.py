import keras
import numpy as np
import pytest

import kerasperf as kp

pytestmark = pytest.mark.backends


def trained(kind, shape, name="kernel"):
    chance = np.random.default_rng(0)
    variable = keras.Variable(chance.standard_normal(shape, "float32"), name=name)
    optimizer = kind(0.1, weight_decay=0.2, exclude_layers=["logits"])
    for _ in range(3):
        optimizer.apply([keras.ops.array(chance.standard_normal(shape, "float32"))], [variable])
    return variable.numpy()


@pytest.mark.parametrize("shape", [(3, 3, 2, 5), (2, 2, 9), (6, 4)])
def test_a_kernel_moves_as_its_matrix_does_under_stock_muon(shape):
    wanted = trained(keras.optimizers.Muon, (int(np.prod(shape[:-1])), shape[-1]))
    np.testing.assert_allclose(trained(kp.optimizers.ConvMuon, shape), wanted.reshape(shape), 1e-4)


@pytest.mark.parametrize(
    ("shape", "name"), [((5,), "bias"), ((1, 3, 4), "logits"), ((1, 3, 4), "embedding")]
)
def test_the_rest_is_left_to_adamw(shape, name):
    found = trained(kp.optimizers.ConvMuon, shape, name)
    np.testing.assert_array_equal(found, trained(keras.optimizers.Muon, shape, name))
