"""Makes every kind of collective call, and saves what this rank got. Usage: FOLDER"""

import importlib
import json
import os
import pickle
import sys
from pathlib import Path

if os.environ["KERAS_BACKEND"] == "jax":
    sys.modules["tensorflow"] = None  # as if it were not installed

import exchange_inputs
import keras  # before kp.init, as in many programs
import numpy as np
from collective_inputs import awkward_halves, gathered_rows, of_every_type, summands

import kerasperf as kp
from kerasperf.distribute import agreement, job

kp.init(precision="mixed_bfloat16")
kp.init(precision="float32")
engine, rank, folder = job.engine(), kp.rank(), Path(sys.argv[1])
calls = importlib.import_module(f"{keras.config.backend()}_calls")
got, arrays = {}, {}


def keep(name, tensors):
    arrays[name] = [np.asarray(tensor) for tensor in tensors]


keep("host sum", engine.allreduce(summands(rank), "sum"))
keep("host copy", engine.broadcast(of_every_type(rank), "copy"))
keep("host rows", [engine.allgather(x, "rows") for x in gathered_rows(rank)])
typed = [x[: rank + 1] for x in of_every_type(rank)[:-2]]
keep("host typed rows", [engine.allgather(x, "typed") for x in typed])
large = np.random.default_rng(rank).integers(-999, 999, 3_000_001).astype(np.float32)
keep("host large", [engine.allreduce([large], "large")[0][::100_000]])
keep("device large", [engine.allreduce([keras.ops.array(large)], "large")[0][::100_000]])
keep("halves", engine.allreduce([keras.ops.array(awkward_halves(rank))], "halves"))
calls.make(keep, got)

for options, (route, compression) in exchange_inputs.OPTIONS.items():
    exchange = engine.exchange(options, exchange_inputs.SLOTS, route, compression)
    average = calls.compiled_exchange(exchange)
    for name in exchange_inputs.STEPS:
        keep(f"{options}, {name}", average(exchange_inputs.step(name, rank)))
        got[f"report of {options}, {name}"] = exchange.report()

model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1, kernel_initializer="ones")])
model.compile("sgd", "mse")
rows = 2 + rank  # so that a step which involved the other ranks could not run
with kp.alone():
    history = model.fit(np.ones([rows, 2]), np.zeros([rows, 1]), epochs=1 + rank, verbose=0).history
got["stock loss"] = history["loss"][0]
got["stock prediction"] = model.predict(np.zeros([rows, 2]), verbose=0).shape
got["objects"] = engine.gather_objects({"rank": rank, "text": "é\n" * rank}, "objects")
got["poll"] = agreement.poll("question", 2**60 - rank)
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
(folder / f"{rank}.json").write_text(json.dumps(got))
(folder / f"{rank}.pickle").write_bytes(pickle.dumps(arrays))
