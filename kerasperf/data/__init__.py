"""Files in, `tf.data` out. Each kind of data is a subpackage that loads on first use."""

from kerasperf.runtime.lazy import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__, {}, submodules=["images", "speech", "text"])
