"""Python runs this in each process that `jobs.start` starts, to spare the garbage collector.

A process that lives for seconds would else search all of TensorFlow many times, and again as it
exits.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
