"""What do the GPU paths change in a step that is compiled for an H100? It needs no GPU.

    pip install "jax[cuda13]>=0.11"
    python experiments/gpu_paths.py --models=resnet50 --paths=none,batch_norm+folding,all

The sizes are the GPU check's. A kernel counts as reading each operand whole, and writing each
result. No kernel is tuned or run, so this shows fusions and memory, and no time.
"""

import collections
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import peers_keras
import presenting
from absl import app, flags
from gpu_check.case import MODELS, PATHS, Case

_MODELS = flags.DEFINE_list("models", list(MODELS)[:3], f"Of {', '.join(MODELS)}.")
_PATHS = flags.DEFINE_list("paths", ["none", "all"], "Each is tried; join several with +.")
_PRECISION = flags.DEFINE_string("precision", "mixed_float16", "As for kp.init.")
_KERNELS = flags.DEFINE_integer("kernels", 0, "Kinds of kernel to list, by bytes.", lower_bound=0)

_CARD = "NVIDIA H100 80GB HBM3"
_TARGET = f"""
platform_name: "CUDA" device_description_str: "{_CARD}"
dnn_version_info {{ major: 9 minor: 19 }} runtime_version {{ major: 13 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }} core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 84978434048 memory_bandwidth: 3352320000000
}}"""
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)", re.MULTILINE)
_NO_KERNEL = ("parameter", "bitcast", "get-tuple-element", "tuple", "constant")


def _bytes(types: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(","))))
        for bits, sizes in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types)
    )


def _kernels(program: str) -> Iterator[tuple[str, int]]:
    """The kind and the bytes of each. A loop counts as one kernel."""
    types = {}
    for name, made, op, operands in _INSTRUCTION.findall(program.partition("\nENTRY")[2]):
        types[name] = re.sub(r"\{.*?\}|/\*.*?\*/|, [us]8\[\d+\]", "", made)  # last, a workspace
        if op not in _NO_KERNEL:
            read = " ".join(
                types[one] for one in dict.fromkeys(re.findall(r"%([\w.-]+)", operands))
            )
            yield f"{name.rstrip('.0123456789')} -> {types[name]}", _bytes(read + types[name])


def _compiled(model: Any, batch: Any) -> Any:
    import jax
    from jax import sharding
    from jax.experimental import topologies

    def gradients(weights: list[Any], others: list[Any], x: Any, y: Any) -> Any:
        def loss(weights: list[Any]) -> Any:
            outputs, state = model.stateless_call(weights, others, x, training=True)
            return jax.numpy.mean(model.compute_loss(x, y, outputs)), state

        return jax.value_and_grad(loss, has_aux=True)(weights)

    card = topologies.get_topology_desc("", "cuda", target_config=_TARGET, topology="1x1x1")
    place = sharding.SingleDeviceSharding(card.devices[0])
    parts = model.trainable_variables, model.non_trainable_variables
    shapes = jax.tree.map(
        lambda value: jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=place),
        (*([variable.value for variable in part] for part in parts), *batch),
    )
    mesh = sharding.AbstractMesh(
        (), (), abstract_device=sharding.AbstractDevice(_CARD, None, "gpu")
    )
    with (
        sharding.use_abstract_mesh(mesh),
        mock.patch("jax.default_backend", lambda: "gpu"),
        mock.patch("kerasperf.layers.routes.on_gpu", lambda: True),
    ):
        lowered = jax.jit(gradients).lower(*shapes)
    # On a card, the autotuner decides for each product whether Triton takes it.
    return lowered.compile({"xla_gpu_enable_triton_gemm": False})


def _row(name: str, paths: str) -> dict[str, Any]:
    trial = Case(name, _PRECISION.value, PATHS, False, paths.replace("+", ",")).trial
    compiled = _compiled(peers_keras.build_kerasperf(trial), trial.batch())
    kernels = list(_kernels(compiled.as_text()))
    by_kind: collections.Counter[str] = collections.Counter()
    for kind, size in kernels:
        by_kind[kind] += size
    for kind, size in by_kind.most_common(_KERNELS.value):
        print(f"{name}, {paths}: {size / 1e9:5.2f} GB  {kind}")
    return {
        "model": name,
        "paths": paths,
        "kernels": len(kernels),
        "moved, GB": by_kind.total() / 1e9,
        "temporary, GB": compiled.memory_analysis().temp_size_in_bytes / 1e9,
    }


def main(_: Sequence[str]) -> None:
    os.environ.update(KERAS_BACKEND="jax", JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # only a card could load what it keeps
    rows = [_row(name, paths) for name in _MODELS.value for paths in _PATHS.value]
    presenting.table(f"The forward and backward pass in {_PRECISION.value}, for an H100", rows)


if __name__ == "__main__":
    app.run(main)
