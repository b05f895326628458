"""These fail when Keras or TensorFlow changes a private thing that training leans on."""

import keras
import numpy as np
import pytest
from backends import jax_only, tensorflow_only
from toy import data, dense_model, fit

from kerasperf import backend
from kerasperf.backend import internals
from kerasperf.backend.adapter import Adapter, replaced
from kerasperf.optimizers import binding

pytestmark = pytest.mark.backends


@tensorflow_only
@pytest.mark.parametrize(
    ("options", "xla"), [({}, False), ({"jit_compile": True}, True), ({"run_eagerly": True}, False)]
)
def test_an_optimizer_finds_its_step_and_knows_of_xla(options, xla):
    seen = []

    class Watching(keras.optimizers.SGD):
        def apply(self, *arguments):
            step = binding.find_step(self)
            seen.append((step.model, len(step.batch), backend.tensors.is_compiling()))
            super().apply(*arguments)

    model = dense_model()
    model.compile(Watching(), "mse", **options)
    fit(model, *data())
    assert set(seen) == {(model, 2, xla)}
    assert binding.find_step(model.optimizer) is None


def test_layers_inside_plain_layers_are_found():
    outer = keras.layers.TimeDistributed(keras.layers.Dense(1, dtype="mixed_float16"))
    model = keras.Sequential([keras.Input((2, 3)), outer])
    assert outer.layer in internals.layers_of(model)
    assert binding.computes_in_float16(binding.Step(model))
    assert not binding.computes_in_float16(binding.Step(dense_model()))


def test_a_compiled_models_losses_and_metrics_are_found():
    inputs, loss = keras.Input((4,)), keras.losses.Huber()
    model = keras.Model(inputs, [keras.layers.Dense(2, name=name)(inputs) for name in "ab"])
    scaled = keras.metrics.MeanMetricWrapper(lambda y, p, by: (y - p) * by, by=3)
    model.compile("sgd", [loss, "mse"], loss_weights=[2, 1], metrics=[[scaled], []])
    x, y = data()
    found = model.evaluate(x, [y, y], verbose=0, return_dict=True)
    first, _ = internals.compiled_losses(model)
    assert (first.loss, first.weight, first.tracker.result()) == (loss, 2, found["a_loss"])
    assert internals.loss_tracker(model).result() == found["loss"]
    assert internals.compiled_metrics(model).metrics == [scaled]
    assert len(internals.metric_containers(model)) == 2
    assert internals.function_of(scaled)(5, 1) == 12


def test_batch_norm_asks_one_method_for_its_moments():
    norm = keras.layers.BatchNormalization(epsilon=1e-9)
    moments = np.float32([1]), np.float32([4])
    with replaced(norm, **{internals.MOMENTS: lambda inputs, mask: moments}):
        np.testing.assert_allclose(norm(np.float32([[5]]), training=True), [[2]], rtol=1e-6)


def test_an_output_carries_its_mask():
    output = keras.layers.Embedding(3, 2, mask_zero=True)(np.int32([[1, 0]]))
    assert np.asarray(internals.mask_of(output)).tolist() == [[True, False]]


@pytest.mark.parametrize("steps_per_execution", [1, 2, 3])
def test_batches_that_a_hook_takes_can_be_fed_to_the_step(steps_per_execution):
    ours, theirs, sizes = dense_model(), dense_model(), []

    def hook(run, iterator):
        batches = backend.steps.take(ours, iterator)
        sizes.extend(len(x) for x, _ in batches)
        return run(backend.steps.feed(ours, batches))

    for model in (ours, theirs):
        model.compile("sgd", "mse", steps_per_execution=steps_per_execution)
    ours.make_train_function()
    Adapter.of(ours).add_hook("test", hook)
    for model in (ours, theirs):
        fit(model, *data(18), batch_size=4)
    assert sizes == [4, 4, 4, 4, 2]
    np.testing.assert_allclose(ours.get_weights()[0], theirs.get_weights()[0], atol=1e-6)


@jax_only
def test_keras_keeps_a_hooked_steps_state_without_searching_it():
    import jax

    model, kept = dense_model(), []
    model.compile("sgd", "mse")
    model.make_train_function()
    Adapter.of(model).add_hook("any", lambda run, iterator: run(iterator))

    def note(batch, logs):
        kept.append(model._jax_state["trainable_variables"])

    fit(model, *data(), callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=note)])
    assert not isinstance(kept[-1], list | tuple)  # Keras would have made a tracked copy of those
    np.testing.assert_equal([*map(np.asarray, jax.tree.leaves(kept[-1]))], model.get_weights())


@jax_only
def test_a_hook_may_use_its_callbacks_model_and_may_raise():
    class Reset(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.steps = 0
            Adapter.of(self.model).add_hook(self, self.hook)

        def hook(self, run, iterator):
            logs, self.steps = run(iterator), self.steps + 1
            if self.steps == 3:
                raise KeyboardInterrupt
            self.model.set_weights(dense_model().get_weights())
            return logs

    ours, theirs, (x, y) = dense_model(), dense_model(), data()
    for model in (ours, theirs):
        model.compile("sgd", "mse")
    with pytest.raises(KeyboardInterrupt):
        fit(ours, x, y, batch_size=4, callbacks=[Reset()])
    fit(theirs, x[8:12], y[8:12])
    np.testing.assert_array_equal(ours.get_weights()[0], theirs.get_weights()[0])
    assert int(ours.optimizer.iterations) == 3


def test_what_a_probe_must_leave_alone_is_found():
    assert internals.carries_logits(keras.activations.softmax(keras.ops.ones((1, 2))))
    assert not internals.carries_logits(keras.ops.ones((1, 2)))
    seed = internals.global_seed()
    assert [id(found) for found in internals.used_global_seed()] == [id(seed)]
