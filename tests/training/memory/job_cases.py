"""The program that test_memory_in_a_job.py runs on both workers. It writes FOLDER/RANK.json."""

import json
import sys
from pathlib import Path

import kerasperf as kp

if __name__ == "__main__":
    kp.init("float32", timeout=120)
    sys.path.insert(0, str(Path(__file__).parents[2]))

import keras
from training.memory.small_budgets import MIB, counting_only_the_model, sequences, tower, trained

from kerasperf.training.memory.planner import plan_of

# In the second step, one worker alone meets long sequences.
LENGTHS = [(8, 8), (8, 1024), (8, 8)]


def adam():
    return keras.optimizers.Adam(0.01, epsilon=1e-3)


def model():
    """Its table is frozen, since stock Adam mishandles repeated rows."""
    made = tower(1)
    made.layers[1].trainable = False
    return made


def batches_of(rank):
    return [sequences(3, own[rank], 2 * step + rank) for step, own in enumerate(LENGTHS)]


if __name__ == "__main__":
    ours = model()
    optimizer, batches = adam(), batches_of(kp.rank())
    with counting_only_the_model():
        kp.compile(ours, optimizer, "mse", memory_budget=MIB)
        trained(ours, batches[:-1])
        plan = plan_of(ours)
        kp.compile(ours, optimizer, "mse")  # whose state is sharded by now
        trained(ours, batches[-1:])
    found = {"weights": [w.tolist() for w in ours.get_weights()], "plan": plan}
    Path(sys.argv[1], f"{kp.rank()}.json").write_text(json.dumps(found))
