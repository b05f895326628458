"""Fills an export's folder: the graph in its format, and the example that runs it."""

import importlib.resources
import inspect
import json
from pathlib import Path

import keras

from kerasperf.exports import conversion
from kerasperf.exports.formats import FORMATS, SAVED_MODEL
from kerasperf.exports.pipeline import Pipeline
from kerasperf.runtime.errors import InputError

# The SavedModel format keeps this folder for files that the graph does not read.
EXTRAS = "assets.extra"
_CALLS_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


def write(folder: Path, format: str, pipeline: Pipeline) -> None:
    if format == SAVED_MODEL:
        _write_saved_model(folder, pipeline)
    else:
        conversion.convert(pipeline, format, folder)

    shipped = importlib.resources.files("kerasperf.exports.shipped")
    packages = (FORMATS[format].runtime, "numpy", *pipeline.requirements)
    texts = {
        "example.py": (shipped / f"{pipeline.example}.py").read_text("utf-8"),
        "runtime.py": (shipped / f"run_{format}.py").read_text("utf-8"),
        "requirements.txt": "".join(f"{package}\n" for package in packages),
        f"{EXTRAS}/export.json": json.dumps({"format": format, **pipeline.settings}) + "\n",
    }
    for module in pipeline.modules:
        texts[f"{module.__name__.rpartition('.')[2]}.py"] = inspect.getsource(module)
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8")


def _write_saved_model(folder: Path, pipeline: Pipeline) -> None:
    archive = keras.export.ExportArchive()
    archive.track_and_add_endpoint("serve", pipeline.model, [pipeline.model_inputs])
    predict = archive.add_endpoint("predict", pipeline.predict, list(pipeline.inputs))
    graph = predict.get_concrete_function().graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    if any(node.op in _CALLS_PYTHON for node in nodes):  # it would be saved, and fail on a server
        raise InputError(
            "This model calls tf.py_function or tf.numpy_function, whose Python code no export "
            "can hold. Write that layer with keras.ops."
        )
    archive.write_out(str(folder), verbose=False)
