"""Made-up inputs for any model, from their shapes and types and the layers that they feed."""

import itertools
from typing import Any

import keras
import numpy as np

from kerasperf.backend.internals import layers_of
from kerasperf.runtime.errors import InputError
from kerasperf.tasks.own.building import USUAL_SIZE
from kerasperf.tasks.own.probing import as_array, input_specs, probe
from kerasperf.tasks.settings import TaskSettings

USUAL_LENGTH = 128
SIZES = "--batch_size, --image_size and --sequence_length set their sizes."
_IMAGE_RANK = 4
_WORDS = 1000


def random_inputs(model: keras.Model, config: TaskSettings, seed: int) -> Any:
    """One batch, in the structure that the model takes.

    Ids cover the smallest table that looks them up. Other whole numbers and booleans are ones, as
    in a mask that hides nothing. Floats lie between 0 and 1, where a logarithm or a root is safe.
    """
    specs = _specs_of(model, config)
    flat, chance = keras.tree.flatten(specs), np.random.default_rng(seed)
    shapes = _shapes_of(flat, config)
    words = _words_of(model)

    def filled(spec: keras.KerasTensor, shape: tuple[int, ...], value: int) -> np.ndarray:
        if spec.dtype == "string":
            return keras.ops.convert_to_tensor(chance.choice(words, shape))
        return np.full(shape, value, spec.dtype)

    def looked_up(marked: int | None) -> list[tuple[int, float]]:
        """Each table's rows and its largest id, where only this input is ones."""
        parts = [filled(s, shapes[n], n == marked) for n, s in enumerate(flat)]
        found = probe(model, keras.tree.pack_sequence_as(specs, parts), config.model, SIZES)
        tables = [call for call in found.calls if isinstance(call[0], keras.layers.Embedding)]
        return [(layer.input_dim, as_array(ids).max()) for layer, ids in tables]

    blank, parts = looked_up(None), []
    for number, (spec, shape) in enumerate(zip(flat, shapes, strict=True)):
        pairs = zip(blank, looked_up(number) if blank else (), strict=False)
        rows = [rows for (rows, before), (_, after) in pairs if (before, after) == (0, 1)]
        if rows and spec.dtype not in ("string", "bool"):
            part = chance.integers(min(rows) > 1, min(rows), shape).astype(
                spec.dtype
            )  # 0 is padding
        elif spec.dtype == "uint8":
            part = chance.integers(256, size=shape).astype(spec.dtype)
        elif "float" in spec.dtype:
            part = chance.uniform(0.01, 1, shape).astype(spec.dtype)
        else:
            part = filled(spec, shape, 1)
        parts.append(part)
    return keras.tree.lists_to_tuples(keras.tree.pack_sequence_as(specs, parts))


def _specs_of(model: keras.Model, config: TaskSettings) -> Any:
    specs = input_specs(model)
    if specs is None and config.image_size is None:
        raise InputError(
            f"{config.model} does not know its inputs. Begin it with keras.Input, call it once on "
            "a batch, or give --image_size if it takes images."
        )
    return keras.KerasTensor((None, None, None, 3)) if specs is None else specs


def _shapes_of(specs: list[keras.KerasTensor], config: TaskSettings) -> list[tuple[int, ...]]:
    shapes, used = [], set()
    for spec in specs:
        is_image = len(spec.shape) >= _IMAGE_RANK
        flag, usual = ("image_size", USUAL_SIZE) if is_image else ("sequence_length", USUAL_LENGTH)
        given = getattr(config, flag)
        if None in spec.shape[1:] or given in spec.shape[1:]:
            used.add(flag)
        shapes.append((config.batch_size or 1, *(n or given or usual for n in spec.shape[1:])))
    for flag in {"image_size", "sequence_length"} - used:
        if getattr(config, flag) is not None:
            taken = " and ".join(str(spec.shape) for spec in specs)
            raise InputError(f"{config.model} takes {taken}. Leave out --{flag}.")
    return shapes


def _words_of(model: keras.Model) -> list[str]:
    kinds = keras.layers.TextVectorization, keras.layers.StringLookup
    lookups = [layer for layer in layers_of(model) if isinstance(layer, kinds)]
    known = (layer.get_vocabulary(include_special_tokens=False)[:_WORDS] for layer in lookups)
    return list(map(str, itertools.chain(*known))) or ["word"]
