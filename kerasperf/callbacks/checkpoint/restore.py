"""Puts a model, its optimizers and the other callbacks back as a checkpoint has them."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np

from kerasperf import backend
from kerasperf.backend import derived, layer_state, promotion
from kerasperf.backend.adapter import Adapter
from kerasperf.backend.interface.steps import Batch
from kerasperf.backend.interface.tensors import Variable
from kerasperf.callbacks.checkpoint import state
from kerasperf.callbacks.checkpoint.files import CheckpointFiles, Manifest
from kerasperf.callbacks.checkpoint.paths import Named, drivers_of, stateful_layers_of, variables_of
from kerasperf.callbacks.checkpoint.ranks import Arrays, hand_out, of_rank
from kerasperf.callbacks.checkpoint.workers import is_same_job
from kerasperf.distribute import job, replicas
from kerasperf.distribute.agreement import from_first

Values = list[tuple[Variable, np.ndarray]]


def has_open_window(model: keras.Model) -> bool:
    """Whether gradients have been accumulated that no update has used yet."""
    Adapter.of(model).sync()
    return any(driver.has_open_window() for driver in drivers_of(model))


def restore_weights(model: keras.Model, files: CheckpointFiles, manifest: Manifest) -> None:
    """Restores the layers and nothing else. All workers call it together."""
    Adapter.of(model).sync()
    groups = {"weights": variables_of(model)["weights"]}
    arrays = state.migrated(read_arrays(files, manifest), manifest["format"], groups)
    where = str(files.folder / manifest["file"])
    state.assign(groups, arrays, where)
    places = manifest.get("kept", {}).get("overflow", {}).get("promoted", ())
    promotion.promote(model, promotion.parts_at(model, places))
    _restore_layers(model, arrays, where)


def restore(
    model: keras.Model,
    callbacks: Sequence[keras.callbacks.Callback],
    files: CheckpointFiles,
    manifest: Manifest,
    arrays: Arrays,
    batches: Sequence[Batch],
) -> Values:
    """Restores all state. `batches` are any of the training data, for one call.

    Returns:
        Variables, with their values, that the start of an epoch resets or may change.
    """
    same_job = is_same_job(manifest)
    own = manifest["ranks"][job.rank() if same_job else 0]
    where = str(files.folder / manifest["file"])
    Adapter.of(model).sync()
    for key, (_, set_state) in Adapter.of(model).kept.items():
        if key in manifest.get("kept", {}):
            set_state(manifest["kept"][key])
    _restore_state_of_layers(model, arrays, where)  # a step may not run without its vocabulary
    if same_job:
        backend.steps.trace_again(model, own["traces"], batches[0])
    # The first step creates variables, copies rank 0's and separates the seeds. After this one,
    # whose effects are all overwritten, none of that can undo what is restored.
    backend.steps.train(model, batches)
    groups = variables_of(model)
    ranks = range(1 if same_job else len(manifest["ranks"]))
    each = [state.migrated(of_rank(arrays, rank), manifest["format"], groups) for rank in ranks]
    arrays = each[0] if same_job else each[0] | _joint_window(model, groups, manifest, each)
    arrays = state.with_own_shards(model, groups["optimizers"], arrays)
    is_new_rank = not same_job and job.rank() > 0
    if state.misfit("metrics", groups["metrics"], arrays):
        del groups["metrics"]  # they decide no step, and the open epoch's then start anew
    state.assign(groups, arrays, where)
    if _restore_layers(model, arrays, where) and same_job:
        backend.steps.trace_again(model, own["traces"], batches[0])
    if not is_new_rank:
        state.restore_generators(own, arrays)
    elif not job.is_virtual():
        replicas.separate_seeds(model)
    for driver in drivers_of(model):
        driver.resume(keep_window=manifest["position"]["workers"] == job.virtual_size())
    state.restore_callbacks(callbacks, own, arrays, groups["weights"])
    rates = [v for v in groups["optimizers"].values() if v.name == "learning_rate"]
    return [(v, v.numpy()) for v in [*groups.get("metrics", {}).values(), *rates]]


def _joint_window(
    model: keras.Model, groups: Mapping[str, Named], manifest: Manifest, each: list[Arrays]
) -> Arrays:
    """This process's part of another job's open accumulation, given each rank's arrays.

    Virtual workers all hold the whole sum. Other workers hold a part each, and any parts will do.
    """
    window = {id(variable) for driver in drivers_of(model) for variable in driver.window()}
    names = (f"optimizers/{path}" for path, v in groups["optimizers"].items() if id(v) in window)
    parts = each[:1] if manifest.get("virtual") else each
    totals = {name: np.sum([own[name] for own in parts], 0) for name in names if name in each[0]}
    is_holder = job.is_virtual() or job.rank() == 0
    return {
        name: np.array(total) if is_holder else np.zeros_like(total)
        for name, total in totals.items()
    }


def _restore_layers(model: keras.Model, arrays: Arrays, where: str) -> bool:
    """Is called once the weights are assigned. Returns whether the steps were made anew."""
    return any([_restore_state_of_layers(model, arrays, where), derived.refresh(model)])


def _restore_state_of_layers(model: keras.Model, arrays: Arrays, where: str) -> bool:
    stored = {name: layer for name, layer in stateful_layers_of(model).items() if name in arrays}
    changed = [layer_state.restore(layer, arrays[name], where) for name, layer in stored.items()]
    if any(changed):
        Adapter.of(model).remake()
    return any(changed)


def read_arrays(files: CheckpointFiles, manifest: Manifest) -> Arrays:
    """This rank's arrays of a checkpoint. If that is of another job, those of all its ranks."""
    stored: Arrays = {}
    from_first(lambda: stored.update(files.arrays(manifest["file"])))
    return hand_out(stored, manifest["arrays"], only_own=is_same_job(manifest))
