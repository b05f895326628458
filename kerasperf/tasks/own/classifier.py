"""Fits a user's image classifier to the task, which gives square RGB images and wants logits."""

import dataclasses
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasperf.data.images.transform import ImageTransform
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.tasks.own import head
from kerasperf.tasks.own.building import USUAL_SIZE, OwnModel
from kerasperf.tasks.own.precision import set_precision
from kerasperf.tasks.own.probing import Probe, as_array, input_specs, probe, trained_weights
from kerasperf.tasks.settings import PIXEL_SCALES, TaskSettings

_GREY = np.array([0.299, 0.587, 0.114], "float32")
_SCALED = 30  # pixels of up to 255 are below this once a model has scaled them


@dataclasses.dataclass(frozen=True)
class Classifier:
    """The user's model, whose `call` now takes what `transform` makes and gives logits.

    Only that method is replaced, so a saved file takes and gives what the user's model did.
    """

    model: keras.Model
    transform: ImageTransform
    classes: int
    class_weights: list[keras.Variable]


@dataclasses.dataclass(frozen=True)
class _Input:
    """What the model takes. A size is None where it takes any."""

    height: int | None
    width: int | None
    channels: int
    data_format: str
    has_channel_axis: bool = True

    def shape(self, side: int) -> tuple[int, ...]:
        sides = self.height or side, self.width or side
        if not self.has_channel_axis:
            return sides
        is_last = self.data_format == "channels_last"
        return (*sides, self.channels) if is_last else (self.channels, *sides)


def fitted(
    own: OwnModel,
    config: TaskSettings,
    classes: int | None,
    stored: ImageTransform | None,
    *,
    trains: bool = False,
    has_other_classes: bool = False,
) -> Classifier:
    """Builds the model and fits it.

    Args:
        own: Where it comes from.
        config: The run's settings.
        classes: How many it must tell apart, or None for as many as it does.
        stored: The transform that it was trained with, if that is known.
        trains: Whether it is about to be trained, and not used as it is.
        has_other_classes: Whether it needs a new head even if the old one has the right size.
    """
    size = config.image_size  # and not the stored one: a function gets what it got in training
    known = {"classes": classes, "image_size": size, "input_shape": size and (size, size, 3)}
    model = own.create({name: value for name, value in known.items() if value})
    wanted = _input_of(model, own.name, config)
    size = max(wanted.height or 0, wanted.width or 0) or size
    size = size or (stored.size if stored else USUAL_SIZE)
    pixels = np.random.default_rng(0).integers(0, 256, (2, *wanted.shape(size))).astype("float32")
    found = probe(model, pixels, own.name, "If it needs another size, give --image_size.")
    crop = stored.eval_crop_fraction if stored and not trains else config.eval_crop_fraction
    transform = ImageTransform(size, config.augmentation, crop, data_format=wanted.data_format)
    if stored is not None and config.pixel_scale is None:
        mean, std = stored.mean, stored.std
    else:
        mean, std = PIXEL_SCALES[config.pixel_scale or _scale_of(model, found, own.name, trains)]
    if wanted.channels == 1 and len({*mean}) > 1:  # grey is then a mix of like channels
        mean, std = ((float(np.dot(_GREY, values)),) * 3 for values in (mean, std))

    had = head.classes_of(found, own.name)
    if classes is not None and (had != classes or has_other_classes):
        model = _with_new_head(model, found, own, had, classes)
        found = probe(model, pixels, own.name)
    set_precision(model, own.name)  # of the layers that were made only as it was built
    head.widen(found)
    is_bgr = (tuple(mean), tuple(std)) == PIXEL_SCALES["caffe"]
    forward = head.giving_logits(model.call, found)
    vars(model)["call"] = lambda x, *more, **named: forward(
        _given(x, wanted, is_bgr), *more, **named
    )
    model.input_spec = keras.InputSpec(min_ndim=3)  # it is not stored with the model
    transform = dataclasses.replace(transform, mean=mean, std=std)
    return Classifier(model, transform, classes or had, head.weights_of(found))


def _input_of(model: keras.Model, name: str, config: TaskSettings) -> _Input:
    if getattr(model, "preprocessor", None) is not None:
        raise InputError(
            f"{name} has a `preprocessor` outside its layers, which an export would lack. Set that "
            "to None, and give --pixel_scale."
        )
    specs = keras.tree.flatten(input_specs(model))
    if specs == [None]:
        return _Input(None, None, 3, config.data_format)
    shape = specs[0].shape[1:]
    wanted = None
    if len(shape) == 2:
        wanted = _Input(shape[0], shape[1], 1, "channels_last", has_channel_axis=False)
    elif len(shape) == 3 and shape[2] in (1, 3):
        wanted = _Input(shape[0], shape[1], shape[2], "channels_last")
    elif len(shape) == 3 and shape[0] in (1, 3):
        wanted = _Input(shape[1], shape[2], shape[0], "channels_first")
    if wanted is None or len(specs) > 1:
        raise InputError(
            f"{name} takes {' and '.join(str(spec.shape) for spec in specs)}, but images need one "
            "input with 1 or 3 channels, such as keras.Input((224, 224, 3)). "
            "`kerasperf benchmark` with no data times a model of any inputs."
        )
    side = max(wanted.height or 0, wanted.width or 0)
    for flag, is_ignored in {
        "image_size": side and config.image_size not in (None, side),
        "progressive_resizing": side and config.progressive_resizing,
        "data_format": config.data_format not in ("channels_last", wanted.data_format),
    }.items():
        if is_ignored:
            raise InputError(
                f"{name} takes only images of shape {tuple(shape)}. Leave out --{flag}."
            )
    return wanted


def _given(images: Any, wanted: _Input, is_bgr: bool) -> Any:
    """Turns the task's images into the model's."""
    if len(images.shape) == 3:  # they are its own: Keras traces those too, for a SavedModel
        return images
    axis = -1 if wanted.data_format == "channels_last" else 1
    if wanted.channels == 1 and images.shape[axis] == 3:
        shares = _GREY if axis == -1 else _GREY[:, None, None]
        images = ops.sum(ops.cast(images, "float32") * shares, axis, keepdims=True)
    elif is_bgr:
        images = ops.flip(images, axis)
    if wanted.height and wanted.width and wanted.height != wanted.width:
        sides = wanted.height, wanted.width
        images = ops.image.resize(
            ops.cast(images, "float32"), sides, data_format=wanted.data_format
        )
    return images if wanted.has_channel_axis else images[..., 0]


def _scale_of(model: keras.Model, found: Probe, name: str, trains: bool) -> str:
    """Judged by what pixels of 0 to 255 have become at the first layer that learns."""
    learning = (
        inputs
        for layer, inputs in found.calls
        if layer.weights and not isinstance(layer, keras.layers.Normalization)
    )
    seen = as_array(next(learning, found.outputs))
    low, high = float(seen.min()), float(seen.max())
    takes_bytes = getattr(keras.tree.flatten(input_specs(model))[0], "dtype", None) == "uint8"
    if takes_bytes or max(-low, high) < _SCALED or (low < -_SCALED and high - low < 400):
        return "0..255"
    if high - low >= 400:  # it has stretched them, and so expects small ones
        return "0..1"
    trained = trained_weights(model)
    if not trained:
        notice(f"{name} does not scale its input, so it gets --pixel_scale=imagenet.")
        return "imagenet"
    choices = (
        "--pixel_scale=0..1 if you divided by 255, -1..1 for MobileNet, Inception, Xception and "
        "ResNet V2, caffe for ResNet50 and VGG, imagenet for DenseNet, or 0..255"
    )
    frozen = any(not layer.trainable and layer.weights for layer, _ in found.calls)
    if frozen or not trains:
        raise InputError(
            f"{name} is trained and does not scale its input, so nothing tells which pixels it "
            f"expects. Give {choices}."
        )
    notice(
        f"{name} does not scale its input, and will learn on pixels of 0 to 1. If it was trained "
        f"on others, it starts better with {choices}."
    )
    return "0..1"


def _with_new_head(
    model: keras.Model, found: Probe, own: OwnModel, had: int, classes: int
) -> keras.Model:
    changed = head.with_classes(model, found, classes)
    if changed is None:
        raise InputError(
            f"{own.name} tells {had} classes apart and the data has {classes} others, but it does "
            "not end in a Dense layer that can be replaced. Give --model=package.module:function, "
            "with a function that takes `classes`."
        )
    if own.run is None:
        notice(f"{own.name} was made for {had} other classes. It gets a new last layer.")
    return changed
