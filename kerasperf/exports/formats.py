"""The formats, and what each needs. Imports without TensorFlow."""

import dataclasses

from kerasperf.runtime.errors import import_extra

SAVED_MODEL = "saved_model"


@dataclasses.dataclass(frozen=True)
class Format:
    """A kind of export. Its name is also that of its default folder, and of its extra.

    Attributes:
        title: Its name in messages.
        runtime: The package that runs it.
        modules: What writing it imports, beside TensorFlow.
        takes_batches: LiteRT converts a recurrent layer only for a fixed batch size, here 1.
    """

    title: str
    runtime: str
    modules: tuple[str, ...] = ()
    takes_batches: bool = True


FORMATS = {
    SAVED_MODEL: Format("a SavedModel", "tensorflow"),
    "onnx": Format("ONNX", "onnxruntime", ("onnxruntime", "tf2onnx")),
    "litert": Format("LiteRT", "ai-edge-litert", ("ai_edge_litert",), takes_batches=False),
}


def require(name: str) -> None:
    """Raises `InputError`, with the command to install it, if the format lacks a package."""
    for module in FORMATS[name].modules:
        import_extra(module, name, f"Exporting to {FORMATS[name].title}")
