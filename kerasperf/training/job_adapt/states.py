"""Makes what preprocessing layers hold the same on all workers. Most of it is no weight."""

import gc
import hashlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np
from keras import layers

from kerasperf.backend.adapter import Adapter
from kerasperf.backend.internals import layers_of
from kerasperf.distribute import job
from kerasperf.distribute.gathering import as_array, gather_arrays
from kerasperf.runtime.errors import JobError

KINDS = (layers.Normalization, layers.Discretization, layers.StringLookup, layers.IntegerLookup)
_SETTINGS = ("axis", "num_bins", "max_tokens", "output_mode")
_NAME = "adapted layers"
_adapted_alone: weakref.WeakSet[Any] = weakref.WeakSet()


class _State(NamedTuple):
    """What a worker says of one layer.

    Attributes:
        exact: A digest of what it holds, or None if it has been neither adapted nor given that.
        content: A digest that is equal wherever rank 0's state serves as well as this one.
        alone: Whether this worker adapted it without the others.
    """

    exact: str | None
    content: str | None
    alone: bool


def kind_of(layer: Any) -> str:
    """What a layer has in common with its twins on other workers. Keras's names may differ."""
    return f"{type(layer).__name__}{[getattr(layer, name, None) for name in _SETTINGS]}"


def states_in(model: keras.Model) -> list[str | None]:
    """A digest of what each of its preprocessing layers holds."""
    return [_state_of(layer).exact for layer in layers_of(model) if isinstance(layer, KINDS)]


def note_adapted(adapted: Iterable[Any], *, alone: bool) -> None:
    for layer in adapted:
        (_adapted_alone.add if alone else _adapted_alone.discard)(layer)


def share_states_in_fit(model: keras.Model) -> None:
    """Has `fit`, and `evaluate` outside it, begin with `share_states`."""
    running: list[None] = []

    def sharing(run: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if not running and job.size() > 1:
            share_states(model)
        running.append(None)
        try:
            return run(*arguments, **options)
        finally:
            running.pop()

    for method in ("fit", "evaluate"):
        Adapter.of(model).wrap(method, share_states, sharing)


def share_states(model: keras.Model) -> None:
    """Gives all workers one worker's state of each layer, or refuses. All call it together.

    That is right if only that worker adapted the layer, or if the others have no state or the
    same words in another order. It is not if each has learnt from other data.
    """
    found = [layer for layer in layers_of(model) if isinstance(layer, KINDS)]
    if _adapted_alone:
        gc.collect()  # one that the program has dropped is no reason to refuse
    alone = [[kind_of(layer), _state_of(layer).exact] for layer in _adapted_alone]
    own = [list(map(kind_of, found)), list(map(_state_of, found)), alone]
    kinds, states, all_alone = zip(*job.engine().gather_objects(own, _NAME), strict=True)
    _refuse_if_adapted_apart(all_alone)
    if any(theirs != kinds[0] for theirs in kinds):
        if all(job.engine().gather_objects(model.built, _NAME)):
            job.require_same("models", {"preprocessing layers": kinds[job.rank()]})
        return
    for layer, theirs in zip(found, zip(*states, strict=True), strict=True):
        held = [_State(*state) for state in theirs]
        if len({state.exact for state in held}) > 1:
            source = _source_of(layer, held)
            _copy(layer, source, is_stale=held[job.rank()].exact != held[source].exact)
            Adapter.of(model).remake()  # traces hold the old state as a constant
        _adapted_alone.discard(layer)


def _refuse_if_adapted_apart(alone: Sequence[Sequence[Sequence[str]]]) -> None:
    """Also for layers that only the data's pipeline uses: all adapted one, but never met."""
    for kind in dict.fromkeys(kind for kind, _ in alone[0]):
        digests = [{exact for its, exact in theirs if its == kind} for theirs in alone]
        if all(digests) and not set.intersection(*digests):
            _refuse(f"A {kind.partition('[')[0]} layer")


def _source_of(layer: Any, states: Sequence[_State]) -> int:
    holders = [rank for rank, state in enumerate(states) if state.exact]
    alone = [rank for rank in holders if states[rank].alone]
    if len(alone) == 1:
        return alone[0]
    if len({states[rank].content for rank in holders}) > 1:
        _refuse(f"The layer `{layer.name}`")
    return holders[0]


def _refuse(what: str) -> NoReturn:
    raise JobError(
        f"{what} has learnt from different data on each rank, so the ranks would train different "
        "models. Call its `adapt` on all ranks, with data from kp.shard or with all the data, or "
        "give it the same values on all."
    )


def _state_of(layer: Any) -> _State:
    alone = layer in _adapted_alone
    if isinstance(layer, layers.Discretization):
        exact = None if layer.bin_boundaries is None else digest(list(layer.bin_boundaries))
        return _State(exact, exact, alone)
    if isinstance(layer, layers.Normalization):
        if layer.input_mean is not None:
            exact = digest(
                *(as_array(v).tolist() for v in (layer.input_mean, layer.input_variance))
            )
            return _State(exact, exact, alone)
        mean, variance = _moments_of(layer)
        is_blank = not mean.any() and (variance == 1).all()
        exact = None if is_blank else digest(mean.tobytes(), variance.tobytes())
        return _State(exact, exact if alone else "weights", alone)  # which start from rank 0's
    if not int(layer.lookup_table.size()):
        return _State(None, None, alone)
    tokens, indices = (part.numpy() for part in layer.lookup_table.export())
    tokens, indices = (indices, tokens) if layer.invert else (tokens, indices)
    tokens = tokens[np.argsort(indices)].tolist()
    if layer.output_mode == "tf_idf":
        exact = digest(tokens, layer.idf_weights.numpy().tobytes())
        return _State(exact, exact, alone)
    return _State(digest(tokens), digest(sorted(tokens)), alone)


def _moments_of(layer: Any) -> list[np.ndarray]:
    if not layer.built:
        return [np.zeros(()), np.ones(())]
    return [as_array(layer.adapt_mean), as_array(layer.adapt_variance)]


def digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _copy(layer: Any, source: int, *, is_stale: bool) -> None:
    """Sends the layer's state from the rank `source`. It is taken up where `is_stale`."""
    arrays, note = _export(layer) if job.rank() == source else ([], None)
    arrays, note = gather_arrays(arrays, note, _NAME)[source]
    if isinstance(layer, layers.Normalization):  # the source too may only have had its weights set
        if not layer.built:
            layer.build(tuple(note))
        layer.adapt_mean.assign(arrays[0])
        layer.adapt_variance.assign(arrays[1])
        layer.finalize_state()
    elif is_stale and isinstance(layer, layers.Discretization):
        layer.bin_boundaries = note
    elif is_stale:
        layer.set_vocabulary(note, *arrays)
        if layer.input_vocabulary is not None:  # which a saved model takes its words from
            layer.input_vocabulary = note[-len(layer.input_vocabulary) :]


def _export(layer: Any) -> tuple[list[np.ndarray], Any]:
    if isinstance(layer, layers.Discretization):
        return [], list(map(float, layer.bin_boundaries))
    if isinstance(layer, layers.Normalization):
        return _moments_of(layer), list(layer.get_build_config()["input_shape"])
    tokens = [t.item() if isinstance(t, np.generic) else t for t in layer.get_vocabulary()]
    has_idf = layer.output_mode == "tf_idf"
    return [layer.idf_weights.numpy()[: len(tokens)]] if has_idf else [], tokens
