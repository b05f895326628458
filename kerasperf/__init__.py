"""Makes Keras 3 `model.fit` fast, safe in float16 and correct on many workers.

Importing this package is cheap and changes nothing: each name loads on first use.

    import kerasperf as kp
    kp.init(precision="mixed_float16")
    import keras

    model = kp.models.create("resnet50")
    kp.compile(model, keras.optimizers.SGD(0.1), loss=...)
    model.fit(kp.shard(dataset), callbacks=[kp.callbacks.Throughput()])
"""

from typing import TYPE_CHECKING

from kerasperf.runtime.lazy import lazy_exports
from kerasperf.runtime.version import VERSION as __version__

if TYPE_CHECKING:
    from kerasperf import callbacks, data, layers, models, optimizers
    from kerasperf.distribute.job import local_rank, rank, size
    from kerasperf.distribute.sharding import shard
    from kerasperf.models.acceleration import accelerate
    from kerasperf.optimizers.distributed import DistributedOptimizer
    from kerasperf.runtime.errors import InputError, JobError, NonFiniteGradientsError
    from kerasperf.training.compilation import compile
    from kerasperf.training.initialization import init
    from kerasperf.training.saving import load_model

__all__ = [
    "DistributedOptimizer",
    "InputError",
    "JobError",
    "NonFiniteGradientsError",
    "__version__",
    "accelerate",
    "callbacks",
    "compile",
    "data",
    "init",
    "layers",
    "load_model",
    "local_rank",
    "models",
    "optimizers",
    "rank",
    "shard",
    "size",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "distribute.job": ["local_rank", "rank", "size"],
        "distribute.sharding": ["shard"],
        "models.acceleration": ["accelerate"],
        "optimizers.distributed": ["DistributedOptimizer"],
        "runtime.errors": ["InputError", "JobError", "NonFiniteGradientsError"],
        "training.compilation": ["compile"],
        "training.initialization": ["init"],
        "training.saving": ["load_model"],
    },
    submodules=["callbacks", "data", "layers", "models", "optimizers"],
)
