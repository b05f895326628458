import keras
import numpy as np
import pytest
import tensorflow as tf

from kerasperf import DistributedOptimizer, InputError
from kerasperf.models import registry
from kerasperf.optimizers import LARC
from kerasperf.runs import presets
from kerasperf.runs.config import RunConfig
from kerasperf.runs.optimization import create_optimizer, create_schedule, peak_learning_rate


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


def test_step_decay_comes_at_the_given_epochs():
    settings = {"learning_rate": 1.0, "lr_schedule": "step", "lr_warmup_steps": 0}
    config = presets.configure("resnet50", lr_decay_epochs="5,2", **settings)
    assert rates(config, 900, 10, [19, 20, 49, 50, 899]) == pytest.approx([1, 0.1, 0.1, 0.01, 0.01])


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


def test_the_speech_recipes_schedules():
    settings = {"learning_rate": 0.02, "lr_warmup_steps": 2, "end_learning_rate": 0.004}
    config = presets.configure("resnet50", lr_schedule="polynomial", lr_power=2, **settings)
    assert rates(config, 100, 10, [0, 1, 50, 100]) == pytest.approx([0.01, 0.02, 0.008, 0.004])
    config = presets.configure("resnet50", lr_schedule="exponential", **settings)
    assert rates(config, 9, 9, [4999, 5000, 10_000]) == pytest.approx([0.02, 0.018, 0.0162])


def named_variables():
    variables = []
    for path in ("conv/kernel", "dense/bias", "norm/gamma", "norm/beta", "gru_cell/kernel"):
        scope, _, name = path.rpartition("/")
        with keras.name_scope(scope):
            variables.append(keras.Variable([1.0, -2.0], name=name))
    return variables


@pytest.mark.parametrize(
    ("task", "optimizer", "larc", "penalised"),
    [
        ("speech", "SGD", 0.01, [1, 0, 1, 0, 0]),
        ("speech", "Adam", 0, [1, 0, 1, 0, 0]),
        ("classification", "SGD", 0.01, [1, 1, 0, 0, 1]),
    ],
)
def test_adam_and_larc_see_a_true_l2_term(task, optimizer, larc, penalised):
    model = next(name for name, entry in registry.MODELS.items() if entry.task == task)
    settings = {"learning_rate": 0.1, "lr_schedule": "constant", "momentum": 0.9, "clip_norm": 1.0}
    own = {"beta_2": 1 - 2**-10} if optimizer == "Adam" else {}  # float32 holds 1 - beta_2 exactly
    config = RunConfig(model, optimizer=optimizer, larc=larc, weight_decay=0.3, **settings, **own)
    found = create_optimizer(config, 9, 9)
    found = keras.optimizers.deserialize(keras.optimizers.serialize(found))
    wanted = getattr(keras.optimizers, optimizer)(0.1, 0.9, global_clipnorm=1.0, **own)
    wanted = LARC(wanted, larc) if larc else wanted
    ours, theirs = named_variables(), named_variables()
    found = DistributedOptimizer(found)
    found.build(ours)
    step = tf.function(lambda gradient: found.apply([gradient] * 5, ours))
    for gradient in np.float32([[0.1, 0.2], [-0.3, 0.1], [0.2, 0.2]]):
        step(tf.constant(gradient))
        pairs = zip(penalised, theirs, strict=True)
        wanted.apply([tf.constant(gradient + 0.3 * on * v.numpy()) for on, v in pairs], theirs)
    np.testing.assert_allclose([v.numpy() for v in ours], [v.numpy() for v in theirs], rtol=1e-6)


def test_jaspers_novograd_decays_every_weight_itself():
    settings = {"learning_rate": 0.1, "momentum": 0.95, "weight_decay": 0.01, "larc": 0.001}
    optimizer = create_optimizer(RunConfig("jasper10x5", optimizer="novograd", **settings), 9, 9)
    assert isinstance(optimizer, LARC) and optimizer.inner_optimizer.beta_1 == 0.95
    variables = named_variables()
    optimizer.apply([tf.zeros(2)] * 5, variables)
    assert [float(v[0]) for v in variables] == pytest.approx([0.999] * 5)


def test_naming_another_optimizer_leaves_the_quick_recipe_out():
    quick, plain = (presets.configure("resnet20", **given) for given in ({}, {"optimizer": "sgd"}))
    assert quick.progressive_resizing and not plain.progressive_resizing
    assert (plain.epochs, plain.momentum, plain.lr_schedule) == (20, 0.9, "cosine")
    assert presets.configure("resnet20", optimizer="conv_muon").epochs == quick.epochs == 10
    assert presets.configure("resnet20", learning_rate=0.1).optimizer == "SGD"
    assert not presets.configure("transformer_tiny", batch_size=8).packing
    assert presets.configure("transformer_tiny", epochs=30).dropout is None
    assert presets.configure("transformer_tiny", steps=23).dropout == 0


@pytest.mark.parametrize(
    ("name", "sizes", "tables"),
    [("resnet20", {}, ["logits/kernel"]), ("transformer_tiny", {"sharing": "none"}, ["table"] * 3)],
)
def test_muon_leaves_matrices_of_classes_to_adamw(name, sizes, tables):
    weights = registry.create(name, **sizes).trainable_weights
    optimizer = create_optimizer(presets.configure(name), 9, 9)
    optimizer.build(weights)
    pairs = zip(weights, optimizer.adam_velocities, strict=True)
    left = [w.path for w, velocity in pairs if velocity is not None and len(w.shape) > 1]
    assert len(left) == len(tables) and all(map(str.endswith, left, tables))
