"""Small trained models with the classes that the stored runs lack.

    python tests/models/stored_models.py tests/models/stored/format-N

Beside each `.keras` file it writes a batch, the model's outputs, and its weights one step later.
A file that exists is left as it is.
"""

import sys
from pathlib import Path

import numpy as np

import kerasperf as kp


def speech(chance):
    from kerasperf.models.deepspeech import DeepSpeech2
    from kerasperf.optimizers.l2 import WithL2
    from kerasperf.optimizers.schedules import InverseSquareRoot

    model = DeepSpeech2(depth=1, units=48, classes=4, features=8, width=1 / 16, dropout=0.0)
    inner = kp.optimizers.NovoGrad(InverseSquareRoot(0.05, 1), 0.8, 0.7, weight_decay=0.01)
    optimizer = WithL2(kp.optimizers.LARC(inner, 0.02), 0.1, "bias")
    kp.compile(model, optimizer, kp.models.CTCLoss())
    inputs = chance.standard_normal((2, 9, 8), "float32"), np.array([9, 6], "int32")
    return model, inputs, np.array([[0, 2], [1, -1]], "int32")


def layers(chance):
    import keras

    model = keras.Sequential(
        [
            keras.Input((6, 6, 2)),
            kp.layers.MaxPooling2D(3, 2, margin=1),
            kp.layers.AveragePooling2D(2, 1),
            keras.layers.Reshape((4, 2)),
            kp.layers.Conv1D(3, 2, padding="causal"),
        ]
    )
    rate = kp.optimizers.PolynomialDecay(0.1, 5, end_learning_rate=0.01, power=2)
    kp.compile(model, kp.optimizers.LazyAdam(rate, amsgrad=True), "mse")
    return model, (chance.standard_normal((2, 6, 6, 2), "float32"),), np.ones((2, 4, 3), "float32")


def scaled(chance):
    """It is stored within Keras's loss scaler, with an open window and an exclusion from decay."""
    import keras

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, bias_initializer="ones")])
    optimizer = keras.optimizers.AdamW(0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    kp.compile(model, optimizer, "mse", loss_scale="dynamic", accumulation_steps=3)
    return model, (chance.standard_normal((2, 3), "float32"),), np.ones((2, 2), "float32")


def muon(chance):
    import keras

    model = keras.Sequential([keras.Input((4, 2)), keras.layers.Conv1D(3, 2)])
    kp.compile(model, kp.optimizers.ConvMuon(0.05, momentum=0.8), "mse")
    return model, (chance.standard_normal((4, 4, 2), "float32"),), np.ones((4, 3, 3), "float32")


def gnmt(chance):
    from kerasperf.models.gnmt import GNMT

    model = GNMT(8, width=4, depth=3, dropout=0.0, sharing="embeddings")
    kp.compile(model, "sgd", kp.models.TokenCrossentropy())
    source, target = chance.integers(1, 8, (2, 2, 4), "int32")
    return model, (source, target), target


def results(model, inputs, labels):
    inputs = tuple(inputs) if len(inputs) > 1 else inputs[0]
    outputs = model.predict_on_batch(inputs)
    model.train_on_batch(inputs, labels)
    return {"outputs": outputs, "weights": np.concatenate(model.get_weights(), None)}


def write(folder):
    kp.init(precision="float32")
    folder.mkdir(parents=True, exist_ok=True)
    for create in (speech, layers, scaled, muon, gnmt):
        path = folder / f"{create.__name__}.keras"
        if path.exists():
            continue
        model, inputs, labels = create(np.random.default_rng(0))
        for _ in range(2):
            results(model, inputs, labels)
        model.save(path)
        np.savez(path.with_suffix(".npz"), *inputs, labels=labels, **results(model, inputs, labels))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
