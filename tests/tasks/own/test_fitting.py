"""A user's model, once fitted, agrees with the same file in stock Keras."""

import json
import sys
import zipfile

import keras
import numpy as np
import own_models
import pytest
from keras import layers, ops
from own_models import stack

import kerasperf as kp
from kerasperf.cli import parsing
from kerasperf.cli.main import main
from kerasperf.models import sources
from kerasperf.runs import presets
from kerasperf.tasks.own import classifier, synthetic
from kerasperf.tasks.own.building import OwnModel
from kerasperf.training.saving import open_model

pytestmark = [pytest.mark.backends, pytest.mark.integration]

PIXELS = np.random.default_rng(1).integers(0, 256, (2, 8, 8, 3)).astype("float32")


def trained(model):
    chance = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(chance.normal(0, 0.1, weight.shape))
    return model


def softmax(logits):
    return np.array(ops.softmax(logits))


@pytest.fixture
def fit(tmp_path):
    def fitted(model, classes=None, trains=True, **settings):
        if not isinstance(model, str):
            model.save(tmp_path / "model.keras")
            model = str(tmp_path / "model.keras")
        config = presets.configure(sources.named(model), task="classification", **settings)
        return classifier.fitted(OwnModel(config.model), config, classes, None, trains=trains)

    return fitted


def logits_of(fitted):
    return np.array(fitted.model((PIXELS - fitted.transform.mean) / fitted.transform.std))


def ending_in(*last):
    return trained(stack(layers.Rescaling(1 / 255), layers.Flatten(), *last))


def functional(before=lambda x: x / 255, after=lambda x: x):
    images = keras.Input((8, 8, 3))
    return keras.Model(images, after(layers.Dense(3)(layers.Flatten()(before(images)))))


ENDINGS = {
    "dense": lambda: ending_in(layers.Dense(3, "softmax")),
    "layer": lambda: ending_in(layers.Dense(3), layers.Softmax(), layers.Activation("linear")),
    "activation": lambda: ending_in(layers.Dense(3), layers.Activation("softmax")),
    "nested": lambda: ending_in(keras.Sequential([layers.Dense(3, "softmax")])),
    "op": lambda: trained(functional(after=ops.softmax)),
    "binary": lambda: ending_in(layers.Dense(1, "sigmoid")),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_probabilities_become_logits_and_are_saved_as_they_were(name, fit, tmp_path):
    model = ENDINGS[name]()
    chances, fitted = np.array(model(PIXELS)), fit(model)
    wanted = np.hstack([1 - chances, chances]) if name == "binary" else chances
    np.testing.assert_allclose(softmax(logits_of(fitted)), wanted, atol=1e-5)
    fitted.model.save(tmp_path / "again.keras")
    again = keras.saving.load_model(tmp_path / "again.keras")
    np.testing.assert_allclose(again(PIXELS), chances, atol=1e-5)
    for weight in fitted.model.trainable_weights:  # so sure that a probability would be 0
        weight.assign(weight * 1e4)
    assert np.ptp(logits_of(fitted)) > 200


def test_logits_stay_as_they_are(fit):
    model = ending_in(layers.Dense(3))
    np.testing.assert_allclose(logits_of(fit(model)), model(PIXELS), atol=1e-5)


@pytest.mark.parametrize("is_called", [False, True])
@pytest.mark.filterwarnings("ignore:You are saving a model that has not yet been built")
def test_a_sequential_needs_no_input_layer(is_called, fit):
    model = keras.Sequential([layers.Flatten(), layers.Dense(3)])
    if is_called:  # its file then has this batch size
        model(np.zeros((5, 8, 8, 3)))
    fitted = fit(model, image_size=8)
    assert logits_of(fitted).shape == (2, 3)
    assert fitted.model.inputs[0].shape[0] == (5 if is_called else None)


def test_a_subclass_is_built_and_looked_into(fit):
    fitted = fit("own_models:Subclassed", 5, image_size=8)
    assert fitted.transform.std == (1, 1, 1) and logits_of(fitted).shape == (2, 5)
    wanted = own_models.Subclassed.call(fitted.model, PIXELS)
    np.testing.assert_allclose(softmax(logits_of(fitted)), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("before", "divisor"),
    [
        (lambda x: x, 58.395),
        (lambda x: layers.RandomFlip()(x), 58.395),
        (keras.applications.mobilenet_v2.preprocess_input, 1),
        (keras.applications.resnet50.preprocess_input, 1),
        (lambda x: layers.Normalization(mean=120.0, variance=3600.0)(x), 1),
        (lambda x: layers.Normalization(mean=0.5, variance=0.06)(x), 255),
        (lambda x: layers.Rescaling(2, -1)(x), 255),
    ],
)
def test_pixels_are_scaled_once(before, divisor, fit):
    assert fit(functional(before)).transform.std[0] == divisor


def test_a_trained_model_is_not_given_pixels_on_a_guess(fit):
    model = trained(stack(layers.Conv2D(2, 3), layers.Flatten(), layers.Dense(3)))
    with pytest.raises(kp.InputError, match="--pixel_scale"):
        fit(model, trains=False)
    model.layers[0].trainable = False
    with pytest.raises(kp.InputError, match="--pixel_scale"):
        fit(model)
    for scale, module in [("caffe", "resnet50"), ("-1..1", "xception")]:
        wanted = model(getattr(keras.applications, module).preprocess_input(PIXELS.copy()))
        np.testing.assert_allclose(logits_of(fit(model, pixel_scale=scale)), wanted, atol=1e-3)


@pytest.mark.parametrize("shape", [(8, 8, 1), (8, 8), (1, 8, 8), (4, 8, 3)])
def test_images_are_given_the_models_shape(shape, fit):
    model = trained(
        stack(layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(3), shape=shape)
    )
    fitted = fit(model)
    images = PIXELS.transpose(0, 3, 1, 2) if shape == (1, 8, 8) else PIXELS
    assert fitted.transform.shape == images.shape[1:]
    halved, grey = (PIXELS[:, ::2] + PIXELS[:, 1::2]) / 2, PIXELS @ [0.299, 0.587, 0.114]
    wanted = model(halved if shape == (4, 8, 3) else grey.reshape(2, *shape))
    np.testing.assert_allclose(fitted.model(images), wanted, atol=1e-4)


@pytest.mark.parametrize("name", ENDINGS)
def test_other_classes_get_a_new_head(name, fit, tmp_path):
    fitted = fit(ENDINGS[name](), classes=4)
    fitted.model.save(tmp_path / "again.keras")
    saved = keras.saving.load_model(tmp_path / "again.keras")(PIXELS)
    np.testing.assert_allclose(softmax(logits_of(fitted)), saved, atol=1e-5)
    assert saved.shape == (2, 4)


def test_a_new_head_keeps_the_rest_as_it_is(fit):
    model = ending_in(layers.Dense(5, trainable=False), layers.Dense(9))
    fitted = fit(model, classes=4).model
    np.testing.assert_array_equal(fitted.get_weights()[0], model.get_weights()[0])
    assert [tuple(weight.shape) for weight in fitted.trainable_weights] == [(5, 4), (4,)]


@pytest.mark.parametrize("saved", ["float32", "mixed_float16"])
@pytest.mark.parametrize("run", ["float32", "mixed_bfloat16"])
def test_the_runs_precision_replaces_the_saved_one(saved, run, fit):
    keras.config.set_dtype_policy(saved)
    model = ending_in(layers.Dense(4), layers.Dense(4, dtype="float32"), layers.Dense(3))
    wanted = np.array(model(PIXELS), "float32")
    keras.config.set_dtype_policy(run)
    fitted = fit(model)
    chosen = run if saved == "float32" else "float32"
    policies = [layer.dtype_policy.name for layer in fitted.model.layers]
    assert policies == ["float32", run, run, chosen, "float32"]
    np.testing.assert_allclose(logits_of(fitted), wanted, atol=0.01)


def test_what_cannot_be_fitted_is_refused_with_the_cure(fit):
    dense = ending_in(layers.Dense(3))
    for model, settings, message in [
        (dense, {"image_size": 16}, r"\(8, 8, 3\). Leave out --image_size"),
        (dense, {"progressive_resizing": True}, "Leave out --progressive_resizing"),
        (dense, {"pretrained": "a/b"}, "--pretrained is for kerasperf's models"),
        (stack(layers.Dense(3), shape=(64,)), {}, "1 or 3 channels"),
        (stack(layers.Conv2D(3, 1)), {}, "GlobalAveragePooling2D"),
        (ending_in(layers.Dense(5, "relu")), {"classes": 3}, "function that takes `classes`"),
        (own_models.with_own_layers(3), {}, "Gain.* --model=package.module:function"),
        ("missing.keras", {}, "missing.keras: there is no such file"),
        ("own_modles:f", {}, "there is no module own_modles"),
        ("own_models:brokn", {}, "Did you mean broken"),
        ("own_models:broken", {}, r"own_models.py, line \d+: ZeroDivisionError"),
        ("own_models:needy", {}, "Give `depth` a default"),
        ("own_models:Adversarial", {}, "Use kp.compile"),
        ("own_models:nothing", {}, "must return a keras.Model"),
    ]:
        with pytest.raises(kp.InputError, match=message):
            fit(model, **settings)
    keras.config.set_dtype_policy("float16")
    with pytest.raises(kp.InputError, match="Give --precision=mixed_float16"):
        fit(dense)


@pytest.mark.parametrize(
    ("value", "message"),
    [("net.py:build", "as `import` does"), ("net.h5", "model.save"), ("resnet5", "Did you mean")],
)
def test_a_near_miss_of_a_name_is_explained(value, message):
    with pytest.raises(kp.InputError, match=message):
        parsing.parse("train", [f"--model={value}"])


@pytest.mark.parametrize("module", ["keras_hub", "keras_cv.layers", "keras.src.backend.torch"])
def test_a_config_imports_nothing(module, tmp_path, monkeypatch):
    for package in ("keras_hub", "keras_cv"):
        (tmp_path / f"{package}.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    layer = {
        "module": module,
        "class_name": "Odd",
        "registered_name": "kerasperf>Odd",
        "config": {},
    }
    config = {
        "module": "keras",
        "class_name": "Sequential",
        "config": {"name": "s", "layers": [layer]},
    }
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("config.json", json.dumps(config))
    with pytest.raises(kp.InputError, match=f"needs {module}.Odd"):
        open_model(tmp_path / "model.keras")
    assert module not in sys.modules


def test_synthetic_inputs_suit_their_layers():
    config = presets.configure("a:b", batch_size=300, sequence_length=5)
    batch = synthetic.random_inputs(own_models.recommender(), config, 0)
    assert set(batch["user"]) == set(range(1, 7)) and batch["user"].dtype == "int32"
    assert batch["history"].shape == (300, 5) and 4900 < batch["history"].max() < 5000
    assert batch["mask"].all() and 0 < batch["price"].min() < batch["price"].max() <= 1
    with pytest.raises(kp.InputError, match="Leave out --image_size"):
        synthetic.random_inputs(own_models.recommender(), presets.configure("a:b", image_size=9), 0)


@pytest.mark.usefixtures("restored_process")
@pytest.mark.parametrize(
    ("flags", "objects"),
    [
        ("--model=recommender.keras", "samples"),
        ("--model=own_models:Subclassed --image_size=8", "samples"),
        ("--model=own_models:with_own_layers --forward_only", "samples"),
        ("--model=own_models:with_own_layers --mixup=0.2", "images"),
    ],
)
def test_benchmark_takes_any_model(flags, objects, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own_models.recommender().save("recommender.keras")
    assert main(f"benchmark --steps=6 --batch_size=4 --results_dir=run {flags}".split()) == 0
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["objects"], summary["samples"]) == (objects, 24)
    assert "forward" in flags or (summary["metrics"]["loss"] > 0 and summary["loss_scale"] > 1)
