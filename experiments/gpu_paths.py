"""What do the GPU paths change in the compiled step? It needs no GPU, and runs no step.

    KERAS_BACKEND=jax python experiments/gpu_paths.py --models=resnet50 --paths=none,batch_norm,all

The sizes are the GPU check's. The figures are XLA's own, for the device at hand. Its CPU compiler
fuses less than a GPU's, multiplies 16-bit numbers in float32, and interprets Pallas kernels.
"""

from collections.abc import Sequence
from typing import Any

import peers_keras
import presenting
from absl import app, flags
from gpu_check.case import MODELS, PATHS, Case

_MODELS = flags.DEFINE_list("models", list(MODELS)[:3], f"Of {', '.join(MODELS)}.")
_PATHS = flags.DEFINE_list("paths", ["none", "all"], "Each is tried; join several with +.")
_PRECISION = flags.DEFINE_string("precision", "mixed_float16", "As for kp.init.")


def _row(name: str, paths: str) -> dict[str, Any]:
    trial = Case(name, _PRECISION.value, PATHS, False, paths.replace("+", ",")).trial
    model = peers_keras.build_kerasperf(trial)
    import jax

    def gradients(weights: list[Any], others: list[Any], x: Any, y: Any) -> Any:
        def loss(weights: list[Any]) -> Any:
            outputs, state = model.stateless_call(weights, others, x, training=True)
            return jax.numpy.mean(model.loss(y, outputs)), state

        return jax.grad(loss, has_aux=True)(weights)

    parts = model.trainable_variables, model.non_trainable_variables
    state = [[variable.value for variable in part] for part in parts]
    compiled = jax.jit(gradients).lower(*state, *trial.batch()).compile()
    return {
        "model": name,
        "paths": paths,
        "moved, GB": compiled.cost_analysis()["bytes accessed"] / 1e9,
        "temporary, GB": compiled.memory_analysis().temp_size_in_bytes / 1e9,
    }


def main(_: Sequence[str]) -> None:
    rows = [_row(name, paths) for name in _MODELS.value for paths in _PATHS.value]
    presenting.table(f"The forward and backward pass in {_PRECISION.value}", rows)


if __name__ == "__main__":
    app.run(main)
