import keras
import numpy as np
import pytest

from kerasperf import InputError
from kerasperf.tasks import presets
from kerasperf.tasks.optimization import create_optimizer, create_schedule, peak_learning_rate


def rates(config, steps, per_epoch, at):
    schedule = create_schedule(config, peak_learning_rate(config, 1.0), steps, per_epoch)
    return [float(schedule(update)) for update in at]


def test_the_imagenet_recipe_scales_to_the_global_batch():
    config = presets.configure("resnet50", batch_size=128, accumulation_steps=4, epochs=90)
    cosine = 0.512 * (1 + np.cos(np.pi * np.array([80, 450, 899]) / 900)) / 2
    expected = [0.512 / 80, 0.256, 0.512, *cosine]
    assert rates(config, 3600, 40, [0, 39, 79, 80, 450, 899]) == pytest.approx(expected, abs=1e-6)


def test_step_decay_comes_at_epochs_30_60_and_80_of_90():
    config = presets.configure("resnet50", learning_rate=1.0, lr_schedule="step")
    found = rates(config, 900, 10, [299, 300, 599, 600, 799, 800])
    assert found == pytest.approx([1, 0.1, 0.1, 0.01, 0.01, 0.001])


def test_a_presets_warm_up_shrinks_to_a_short_run_and_the_users_does_not():
    settings = {"learning_rate": 1.0, "lr_schedule": "constant"}
    assert rates(presets.configure("resnet50", **settings), 20, 10, [1, 3]) == [0.5, 1]
    assert rates(presets.configure("resnet50", lr_warmup_epochs=4, **settings), 20, 10, [19]) == [
        0.5
    ]


def test_sgd_decays_as_an_l2_term_would_and_spares_batch_norm():
    settings = {"learning_rate": 0.1, "lr_schedule": "constant", "lr_warmup_steps": 0}
    optimizer = create_optimizer(presets.configure("resnet50", weight_decay=1e-3, **settings), 9, 9)
    variables = [keras.Variable(1.0, name=name) for name in ("kernel", "bias", "gamma", "beta")]
    optimizer.apply([np.float32(0)] * 4, variables)
    weight, velocity = 1.0, 0.0
    for _ in range(100):  # with the term in the loss, until momentum has built up
        velocity = 0.875 * velocity - 0.1 * 1e-3 * weight
    assert [float(v) - 1 for v in variables] == pytest.approx([velocity] * 2 + [0, 0], rel=1e-3)


def test_another_optimizer_starts_from_its_own_defaults():
    config = presets.configure("resnet50", optimizer="adamw", lr_warmup_steps=0)
    ours, stock = create_optimizer(config, 9, 9), keras.optimizers.AdamW()
    assert (ours.beta_1, ours.weight_decay) == (stock.beta_1, stock.weight_decay)
    assert float(ours.learning_rate) == float(stock.learning_rate)
    with pytest.raises(InputError, match="Adafactor has no setting for --momentum"):
        create_optimizer(presets.configure("resnet50", optimizer="adafactor", momentum=0.9), 9, 9)
