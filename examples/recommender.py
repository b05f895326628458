"""A recommender with a table of a million items, of which a step updates only those it looks up.

That holds for LazyAdam, Adagrad and plain SGD. In a job, only those rows travel between workers.
The ratings are made from hidden tastes, which the model has to find.

    python examples/recommender.py
    kerasperf launch --workers=2 examples/recommender.py
"""

import kerasperf as kp

kp.init(precision="float32")

import keras
import numpy as np
from keras import layers

USERS, ITEMS, RATINGS, WIDTH = 500, 1_000_000, 100_000, 16

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
users = rng.integers(0, USERS, RATINGS)
items = rng.permutation(ITEMS)[rng.zipf(1.3, RATINGS) % ITEMS]  # a few hits, and a long tail
tastes, traits = rng.normal(size=(USERS, 4)), rng.normal(size=(ITEMS, 4))
ratings = (tastes[users] * traits[items]).sum(axis=1) / 2 + rng.normal(0, 0.1, RATINGS)

user, item = keras.Input((), dtype="int32"), keras.Input((), dtype="int32")
vectors = [layers.Embedding(USERS, WIDTH)(user), layers.Embedding(ITEMS, WIDTH)(item)]
model = keras.Model([user, item], layers.Dot(axes=1)(vectors))
kp.compile(model, kp.optimizers.LazyAdam(0.02), "mse")

history = model.fit(
    [users, items],
    ratings,
    batch_size=512,
    epochs=3,
    validation_split=0.1,
    callbacks=[kp.callbacks.Throughput()],
    verbose=2,
)
explained = 1 - history.history["val_loss"][-1] / ratings[-RATINGS // 10 :].var()
print(f"Variance of new ratings explained: {explained:.0%}")
