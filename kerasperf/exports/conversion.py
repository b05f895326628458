"""Converts a graph to ONNX or LiteRT, and checks the result in its own runtime.

A converter may write a file that does not load, or that computes something else, and say nothing.
"""

import dataclasses
import importlib
import re
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from kerasperf.exports import new_axes
from kerasperf.exports.formats import FORMATS
from kerasperf.exports.pipeline import Pipeline
from kerasperf.layers import routes
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.noise import filtered

Graph: TypeAlias = tf.types.experimental.ConcreteFunction

ONNX_OPSET = 17
_TOLERANCE = 1e-2  # of an output's largest value; rounding stays far below
_LACKING_OP = re.compile(r"(?:error: 'tf\.|No Op registered for )(\w+)")


@filtered(lambda _: "")  # a converter prints pages, and its error repeats the cause
def convert(pipeline: Pipeline, format: str, folder: Path) -> None:
    """Writes the one file that the format's `runtime.py` loads."""
    runtime = importlib.import_module(f"kerasperf.exports.shipped.run_{format}")
    if not FORMATS[format].takes_batches:
        pipeline = _one_at_a_time(pipeline)
    expected = [pipeline.predict(*map(tf.constant, probe.values())) for probe in pipeline.probes]
    graph = _traced(pipeline)
    title, cure = FORMATS[format].title, "Export it with --format=saved_model."
    try:
        (folder / runtime.FILE).write_bytes(_CONVERTERS[format](graph))
        predict = runtime.load(folder)
        found = [predict(**probe) for probe in pipeline.probes]
    except OSError:
        raise
    except Exception as error:  # converters and runtimes raise many types
        lacking = ", ".join(sorted(set(_LACKING_OP.findall(str(error)))))
        cause = f"it lacks {lacking}" if lacking else " ".join(str(error).split())[:400]
        raise InputError(f"{title} cannot hold this model: {cause.rstrip('.')}. {cure}") from error
    for theirs, ours in zip(found, expected, strict=True):
        for name, wanted in ours.items():
            if wanted.dtype.is_floating and not _agree(theirs[name], wanted.numpy()):
                raise InputError(f"In {title}, this model's `{name}` come out wrong. {cure}")


def _agree(found: np.ndarray, wanted: np.ndarray) -> bool:
    margin = _TOLERANCE * np.abs(wanted).max()
    return found.shape == wanted.shape and bool((np.abs(found - wanted) <= margin).all())


def _one_at_a_time(pipeline: Pipeline) -> Pipeline:
    """Fixes the batch size at 1. An input of one axis has no batch."""
    inputs = tuple(
        tf.TensorSpec([1, *x.shape[1:]], x.dtype, x.name) if x.shape.rank > 1 else x
        for x in pipeline.inputs
    )
    probes = tuple({k: x[:1] if x.ndim > 1 else x for k, x in p.items()} for p in pipeline.probes)
    return dataclasses.replace(pipeline, inputs=inputs, probes=probes)


def _traced(pipeline: Pipeline) -> Graph:
    """As one graph of plain ops. Keras has XLA compile some, in calls that tf2onnx cannot open."""
    new_axes.install()
    function = tf.function(pipeline.predict, input_signature=pipeline.inputs, autograph=False)
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)  # so the functions that it calls become part of it
    try:
        with routes.portable():
            return function.get_concrete_function()
    finally:
        tf.config.run_functions_eagerly(before)


def _to_onnx(graph: Graph) -> bytes:
    """tf2onnx's own `from_function` would make inputs of the constants that a layer holds."""
    from tf2onnx import convert, tf_loader

    specs, _ = graph.structured_input_signature
    inputs = {x.name: spec.name for x, spec in zip(graph.inputs, specs, strict=False)}
    outputs = {
        x.name: k for x, k in zip(graph.outputs, sorted(graph.structured_outputs), strict=True)
    }
    model, _ = convert.from_graph_def(
        tf_loader.from_function(graph, list(inputs), list(outputs)),
        input_names=list(inputs),
        output_names=list(outputs),
        opset=ONNX_OPSET,
        custom_op_handlers={"Erfc": (_erfc_in_onnx, [])},
        tensors_to_rename=inputs | outputs,
    )
    return model.SerializeToString()


def _erfc_in_onnx(graph: Any, node: Any, *_: Any, **__: Any) -> None:
    """GELU is made of it."""
    one = graph.make_const(f"{node.name}/one", np.ones((), np.float32))
    erf = graph.make_node("Erf", list(node.input))
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _to_litert(graph: Graph) -> bytes:
    holder = tf.Module()  # without one, the inputs and outputs lose their names
    holder.read = list(graph.variables)
    return tf.lite.TFLiteConverter.from_concrete_functions([graph], holder).convert()


_CONVERTERS = {"onnx": _to_onnx, "litert": _to_litert}
