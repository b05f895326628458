"""`tf.data.Dataset`: a pipeline is read step by step, and built again with the changes it needs."""

from kerasperf.distribute.sharding.tf_data.comparing import compare, origin
from kerasperf.distribute.sharding.tf_data.dividing import (
    batch_size,
    is_left_whole,
    left_whole,
    part,
)

__all__ = ["batch_size", "compare", "is_left_whole", "left_whole", "origin", "part"]
