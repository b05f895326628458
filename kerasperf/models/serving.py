"""Lets `model.export` work with no arguments on models that take sequences."""

from typing import Any

import keras


class SequenceModel(keras.Model):
    """A model that is exported for every batch size and length.

    Keras would take a subclassed model's lengths from its first call, and every input for a float.
    """

    def _serving_inputs(self) -> tuple[Any, ...]:
        """A named `keras.InputSpec` for each input, with None for the sizes that vary."""
        raise NotImplementedError

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> Any:
        signature = input_signature or [self._serving_inputs()]
        return super().export(filepath, format, verbose, signature, **kwargs)
