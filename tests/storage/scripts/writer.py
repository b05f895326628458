"""writer.py URL MEGABYTES: claims the folder, and writes two checkpoints of that size."""

import sys

import numpy as np

from kerasperf.callbacks.checkpoint.files import CheckpointFiles, claimed
from kerasperf.runtime.storage.paths import location

with claimed(folder := location(sys.argv[1])):
    for step in (1, 2):
        arrays = {"values": np.full(int(sys.argv[2]) * 2**20, step, np.uint8)}
        manifest = {"position": {"step": step, "epoch": step}, "arrays": {"values": None}}
        CheckpointFiles(folder).write(manifest, arrays, is_best=False, keep=1)
