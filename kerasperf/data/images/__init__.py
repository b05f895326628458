"""Images from class folders or ImageNet-style TFRecords, as batches for `model.fit`.

data = open_images("imagenet/")
batches = data.train.for_training(ImageTransform(), 256, seed=0)
model.fit(batches.dataset, steps_per_epoch=batches.steps_per_epoch, epochs=90)
"""

from typing import TYPE_CHECKING

from kerasperf.runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from kerasperf.data.images.layout import open_images as open_images
    from kerasperf.data.images.predict import images_to_predict as images_to_predict
    from kerasperf.data.images.synthetic import synthetic_images as synthetic_images
    from kerasperf.data.images.transform import ImageTransform as ImageTransform

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "layout": ["open_images"],
        "predict": ["images_to_predict"],
        "synthetic": ["synthetic_images"],
        "transform": ["ImageTransform"],
    },
)
