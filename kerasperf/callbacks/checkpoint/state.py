"""What the next step depends on: how one worker collects it, and how it takes it back."""

import collections
import random
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerasperf import backend
from kerasperf.backend import layer_state
from kerasperf.backend.interface.tensors import Variable
from kerasperf.backend.internals import global_seed
from kerasperf.callbacks.checkpoint.fit_loop import REMEMBERED, has_global_seed
from kerasperf.callbacks.checkpoint.paths import Named, drivers_of, stateful_layers_of
from kerasperf.distribute import job
from kerasperf.distribute.replicas import name_of
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice

Arrays = dict[str, np.ndarray]
_ARRAY = "kerasperf.array"
# Counters are int64 on TensorFlow and int32 on JAX. Seeds are int64 and uint32.
_WHOLE = ("int32", "int64", "uint32")


def capture(
    model: keras.Model, groups: Mapping[str, Named], callbacks: Sequence[Any]
) -> tuple[dict[str, Any], Arrays]:
    """This worker's state, as JSON values and arrays. The variables must be current.

    Rank 0 has the whole of what is sharded, and the others have none of it. The arrays may share
    memory with the variables and the callbacks, so they must be let go before the next step.
    """
    all_shards = [driver.shards for driver in drivers_of(model)]
    whole = {k: v for one in all_shards for k, v in one.whole(keeps=job.rank() == 0).items()}
    arrays = {
        f"{group}/{path}": _storable(
            whole[id(variable)] if id(variable) in whole else backend.tensors.value_of(variable)
        )
        for group, variables in groups.items()
        for path, variable in variables.items()
        if id(variable) in whole or not any(variable in shards for shards in all_shards)
    }
    arrays |= {name: layer_state.capture(one) for name, one in stateful_layers_of(model).items()}
    states = {}
    for key, callback in _stateful(callbacks).items():
        names = _remembered(callback)
        state = {n: getattr(callback, n) for n in names} if names else callback.get_state()
        try:
            states[key] = _pack(state, f"callbacks/{key}", arrays)
        except TypeError as error:
            notice(f"the state of {type(callback).__name__} is not saved: {error}.")
    for_keras = global_seed().numpy() if has_global_seed() else None
    drawn = [random.getstate(), np.random.get_state(legacy=False), for_keras]
    return {"callbacks": states, "random": _pack(drawn, "random", arrays)}, arrays


def migrated(arrays: Arrays, version: int, groups: Mapping[str, Named]) -> Arrays:
    """The arrays under their paths. Format 1 has only each variable's place in its group."""
    if version > 1:
        return arrays
    names = {
        f"{group}/{place}": f"{group}/{path}"
        for group, variables in groups.items()
        for place, path in enumerate(variables)
    }
    return {names.get(name, name): array for name, array in arrays.items()}


def with_own_shards(model: keras.Model, optimizers: Named, arrays: Arrays) -> Arrays:
    """The arrays, with this worker's part in the place of each that it keeps only a shard of."""
    arrays = dict(arrays)
    for driver in drivers_of(model):
        for path, variable in optimizers.items():
            if (name := f"optimizers/{path}") in arrays:
                arrays[name] = driver.shards.own_part(variable, arrays[name])
    return arrays


def assign(groups: Mapping[str, Named], arrays: Arrays, where: str) -> None:
    """Gives the variables their stored values, or changes none and says what differs."""
    for group, variables in groups.items():
        if problem := misfit(group, variables, arrays):
            raise InputError(f"{where} is of another model or optimizer: {problem}.")
    for group, variables in groups.items():
        for path, variable in variables.items():
            variable.assign(_converted(arrays[f"{group}/{path}"], variable))


def misfit(group: str, variables: Named, arrays: Arrays) -> str | None:
    """Why the stored group does not suit `variables`, if it does not."""
    stored = _paths_in(group, arrays)
    if len(stored) != len(variables):
        return f"its {group} have {len(stored)} variables, and these have {len(variables)}"
    if lacking := [path for path in variables if f"{group}/{path}" not in arrays]:
        other = next(path for path in stored if path not in variables)
        return (
            f"its {group} have `{other}`, and these have `{lacking[0]}`. Layers must keep their "
            "names, and those that have none their order"
        )
    for path, variable in variables.items():
        array, shape, dtype = arrays[f"{group}/{path}"], tuple(variable.shape), _dtype_of(variable)
        is_whole = array.dtype.name in _WHOLE and dtype.name in _WHOLE
        if array.shape != shape or not (is_whole or array.dtype == _carrier(dtype)):
            was, now = f"{array.dtype}{list(array.shape)}", f"{dtype}{list(shape)}"
            return f"`{name_of(variable)}` was {was} and is {now}"
        # Any bits make a seed.
        if is_whole and group != "seeds" and not np.array_equal(array.astype(dtype), array):
            return f"`{name_of(variable)}` holds a number that is too large for {dtype}"
    return None


def restore_callbacks(
    callbacks: Sequence[Any], own: Mapping[str, Any], arrays: Arrays, weights: Named
) -> None:
    """`weights` are the model's, whose order may not be that of the stopped run's."""
    for key, callback in _stateful(callbacks).items():
        if key not in own["callbacks"]:
            continue
        state = _unpack(own["callbacks"][key], arrays)
        if not _remembered(callback):
            callback.set_state(state)
            continue
        if state.get("best_weights"):
            best = dict(zip(_paths_in("weights", arrays), state["best_weights"], strict=True))
            state["best_weights"] = [best[path] for path in weights]
        vars(callback).update(state)


def restore_generators(own: Mapping[str, Any], arrays: Arrays) -> None:
    """Sets Python's, NumPy's and Keras's global generators."""
    (version, words, gauss), for_numpy, for_keras = _unpack(own["random"], arrays)
    if for_keras is not None:
        global_seed().assign(_converted(for_keras, global_seed()))
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(for_numpy)


def _stateful(callbacks: Sequence[Any]) -> dict[str, Any]:
    found, counts = {}, collections.Counter[str]()
    for callback in callbacks:
        if _remembered(callback) or _speaks_for_itself(callback):
            kind = type(callback).__name__
            found[f"{kind}.{counts[kind]}"] = callback
            counts[kind] += 1
    return found


def _speaks_for_itself(callback: Any) -> bool:
    return hasattr(callback, "get_state") and hasattr(callback, "set_state")


def _remembered(callback: Any) -> tuple[str, ...]:
    known = (names for kind, names in REMEMBERED.items() if isinstance(callback, kind))
    return () if _speaks_for_itself(callback) else next(known, ())


def _pack(value: Any, name: str, arrays: Arrays) -> Any:
    """`value` as JSON. Its arrays move to `arrays`, under names that begin with `name`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_pack(member, f"{name}/{place}", arrays) for place, member in enumerate(value)]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return dict(zip(value, _pack(list(value.values()), name, arrays), strict=True))
    is_array = isinstance(value, np.ndarray) and not value.dtype.hasobject
    if not (is_array or keras.ops.is_tensor(value)) or np.asarray(value).dtype.kind in "OSU":
        raise TypeError(f"it holds a {type(value).__name__}, which is neither JSON nor numbers")
    arrays[name] = _storable(value)
    return {_ARRAY: name, "dtype": np.asarray(value).dtype.name}


def _unpack(value: Any, arrays: Arrays) -> Any:
    if isinstance(value, list):
        return [_unpack(member, arrays) for member in value]
    if not isinstance(value, dict):
        return value
    if _ARRAY in value:
        return arrays[value[_ARRAY]].view(value["dtype"])
    return {key: _unpack(member, arrays) for key, member in value.items()}


def _storable(value: Any) -> np.ndarray:
    array = np.asarray(value, order="C")
    return array.view(_carrier(array.dtype))


def _paths_in(group: str, arrays: Arrays) -> list[str]:
    return [name.removeprefix(f"{group}/") for name in arrays if name.startswith(f"{group}/")]


def _converted(array: np.ndarray, variable: Variable) -> np.ndarray:
    dtype = _dtype_of(variable)
    return array.astype(dtype) if dtype.name in _WHOLE else array.view(dtype)


def _dtype_of(variable: Variable) -> np.dtype:
    """That of its value: JAX may keep in 32 bits what was asked for in 64."""
    return np.dtype(keras.backend.standardize_dtype(variable.value.dtype))


def _carrier(dtype: np.dtype) -> np.dtype:
    """A type that `.npy` files know, for the bits of one such as bfloat16."""
    return dtype if dtype.type.__module__ == "numpy" else np.dtype(f"u{dtype.itemsize}")
