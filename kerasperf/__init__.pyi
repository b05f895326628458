from . import (
    callbacks as callbacks,
    data as data,
    layers as layers,
    models as models,
    optimizers as optimizers,
)
from .distribute.job import (
    alone as alone,
    local_rank as local_rank,
    rank as rank,
    size as size,
    virtual_size as virtual_size,
)
from .distribute.sharding import as_shard as as_shard, shard as shard
from .models.acceleration import accelerate as accelerate
from .runtime.errors import (
    InputError as InputError,
    JobError as JobError,
    NonFiniteGradientsError as NonFiniteGradientsError,
)
from .training.compilation import compile as compile
from .training.initialization import init as init
from .training.optimizer import DistributedOptimizer as DistributedOptimizer
from .training.overflow import find_overflow as find_overflow
from .training.saving import load_model as load_model

__version__: str
