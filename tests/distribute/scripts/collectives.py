"""Makes every kind of collective call, and saves what this rank got. Usage: FOLDER"""

import json
import os
import sys
from pathlib import Path

import keras  # before kp.init, as in many programs
import numpy as np
import tensorflow as tf

import kerasperf as kp
from kerasperf.distribute import job

kp.init(precision="mixed_bfloat16")
kp.init(precision="float32")
engine, rank = job.engine(), kp.rank()
got = {}


def keep(name, tensors):
    for index, tensor in enumerate(tensors):
        array = np.asarray(tensor)
        got[f"{name} {index}"] = [str(array.dtype), array.shape, array.tobytes().hex()]


sys.path.append(str(Path(__file__).parent))
from collective_inputs import gathered_rows, of_every_type, summands  # noqa: E402

keep("eager sum", engine.allreduce(summands(rank), "sum"))
keep("graph sum", tf.function(lambda: engine.allreduce(summands(rank), "sum"))())
keep("eager copy", engine.broadcast(of_every_type(rank), "copy"))
keep("graph copy", tf.function(lambda: engine.broadcast(of_every_type(rank), "copy"))())
keep("typed rows", [engine.allgather(x[: rank + 1], "typed") for x in of_every_type(rank)[:-2]])
gather = tf.function(lambda x: engine.allgather(x, "rows"), [tf.TensorSpec([None, 3])])
keep("eager rows", [engine.allgather(x, "rows") for x in gathered_rows(rank)])
keep("graph rows", [gather(x) for x in gathered_rows(rank)])


def add(x):
    return engine.allreduce([x], "a name/with:odd characters")[0]


@tf.function
def in_loop(x, times):
    for _ in tf.range(times):
        x = add(x)
    return x


# Each rank makes the same three calls in its own way: eagerly, in a loop, or unrolled.
ways = [
    lambda x: add(add(add(x))),
    lambda x: in_loop(x, tf.constant(3)),
    tf.function(lambda x: add(add(add(x)))),
]
keep("own way", [ways[(rank + turn) % 3](tf.fill([turn + 1], rank + 1.0)) for turn in range(3)])

any_shape = tf.function(add, [tf.TensorSpec([None, None])])
shapes = [(2, 3), (5, 1), (0, 4), (2, 3)]
# Rank 0 never retraces, and the others always do.
retracing = [(tf.function(add) if rank else any_shape)(tf.fill(s, rank + 1.0)) for s in shapes]
keep("retraced", retracing)


@tf.function
def on_even_steps(x):
    total = tf.zeros_like(x)
    for step in tf.range(5):
        total += tf.cond(step % 2 == 0, lambda: add(x), lambda: tf.zeros_like(x))
    return total


keep("branch", [on_even_steps(tf.constant([rank + 1.0]))])


@tf.function
def in_own_order():
    names = ["first", "second"] if rank else ["second", "first"]
    sums = {name: engine.allreduce([tf.constant(len(name) * 1.0)], name)[0] for name in names}
    return [sums["first"], sums["second"]]


@tf.function
def used_by_one():
    (total,) = engine.allreduce([tf.constant(1.0)], "unused")
    return total if rank == 0 else tf.constant(float(kp.size()))


keep("own order", in_own_order())
keep("unused", [used_by_one(), used_by_one()])

large = np.random.default_rng(rank).integers(-999, 999, 3_000_001).astype(np.float32)
keep("large", [engine.allreduce([large], "large")[0][::100_000]])

model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1, kernel_initializer="ones")])
model.compile("sgd", "mse")
rows = tf.data.Dataset.from_tensor_slices((tf.ones([4, 2]), tf.zeros([4, 1]))).batch(4)
got["stock loss"] = model.fit(rows, verbose=0, shuffle=False).history["loss"]
got["objects"] = engine.gather_objects({"rank": rank, "text": "é\n" * rank}, "objects")
got["place"] = [engine.name, kp.rank(), kp.size(), kp.local_rank(), job.in_job()]
got["policy"] = keras.config.dtype_policy().name

job.require_same("models", {"layers": 3, "shape": [1, {"b": 1, "a": 2}]})
for case, call in {
    "refusal": lambda: job.require_same("models", {"layers": 3, "width": 8 + (rank == 1)}),
    "other engine": lambda: kp.init(precision="float32", engine="single"),
}.items():
    try:
        call()
    except kp.JobError as error:
        got[case] = str(error)

ask = "from kerasperf.distribute import job; print(job.in_job(), job.size())"
got["child"] = os.popen(f"{sys.executable} -c '{ask}'").read().strip()
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(got))
