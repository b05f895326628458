"""TensorFlow's collective ops: a ring over gRPC on CPUs, and NCCL on GPUs."""

import functools
import os
import zlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kerasperf.distribute.cluster import firewall
from kerasperf.distribute.cluster.placement import Address, Placement
from kerasperf.distribute.cluster.rendezvous import bypass_proxy, spell, wait_for_port
from kerasperf.distribute.cluster.variables import variable_set
from kerasperf.distribute.engines.engine import Tensor
from kerasperf.distribute.engines.graph_engine import HOST, Call, GraphEngine, by_dtype, shape_of
from kerasperf.runtime.errors import JobError

_GPU = "/device:GPU:0"
_GROUP_KEYS = {HOST: 7001, _GPU: 7002}
_SUBDIVISIONS = 16  # at most so many rings work on pieces of one large tensor side by side
_INTEGERS = {tf.float16: tf.int16, tf.float32: tf.int32, tf.float64: tf.int64}


class TensorFlowEngine(GraphEngine):
    """Joins the job with nothing but TensorFlow, which matches collectives by a number."""

    name = "tensorflow"

    def __init__(self, placement: Placement, timeout: float, *, on_gpu: bool) -> None:
        self.rank, self.size = placement.rank, placement.size
        self.local_rank, self.local_size = placement.local_rank, placement.local_size
        self._device = _GPU if on_gpu else HOST
        self._op = functools.cache(self._trace_op)
        # A call to a dead rank then fails at once, so the living must listen before the first.
        os.environ["GRPC_FAIL_FAST"] = "true"
        bypass_proxy(host for host, _ in placement.addresses)
        _start_behind_gate(placement)
        for rank, address in enumerate(placement.addresses):
            wait_for_port(address, rank, timeout).close()
        # An op runs where its variables are, and TensorFlow keeps an int32 one on the host.
        with tf.device(self._device):
            self._nccl_order = tf.Variable(0.0, trainable=False)
        super().__init__()
        self.pulse([0])

    def _sum(self, tensors: list[Tensor], call: Call) -> list[Tensor]:
        return self._fused_sum(tensors, call, self._device)

    def _sum_on_host(self, tensor: Tensor, call: Call) -> Tensor:
        return self._collective("sum", tensor, call, HOST)

    def _gather(self, tensor: Tensor, call: Call) -> Tensor:
        # The op needs equal lengths, so the workers first tell each other theirs, and pad.
        shape = tf.shape(tensor, tf.int64)
        rows = self._collective("lengths", shape[:1], call, HOST)
        sizes = tf.ensure_shape(rows, [self.size]) * tf.reduce_prod(shape[1:])
        room = _rounded_up(tf.reduce_max(sizes))
        padded = tf.pad(tf.reshape(tensor, [-1]), [[0, room - sizes[self.rank]]])
        joined = self._collective("gather", padded, call, self._device)
        lengths = tf.reshape(tf.stack([sizes, room - sizes], 1), [-1])
        parts = tf.split(joined, lengths, num=2 * self.size)[::2]
        return tf.reshape(tf.concat(parts, 0), tf.concat([[tf.reduce_sum(rows)], shape[1:]], 0))

    def _swap_rows(self, tensors: list[Tensor], call: Call) -> list[Tensor]:
        (matrix,) = tensors
        received = self._collective("rows", tf.reshape(matrix, [-1]), call, self._device)
        return [tf.reshape(received, matrix.shape)]

    def _copy_from_first(self, tensors: list[Tensor], call: Call) -> list[Tensor]:
        # As a sum of rank 0's bits and zeros: the broadcast op cannot send over 2 GB in pieces.
        def add(words: list[Tensor], call: Call) -> list[Tensor]:
            return self._fused_sum(words, call, HOST, zeros=self.rank > 0)

        with tf.device(HOST):
            words = [tf.bitcast(tensor, _INTEGERS[tensor.dtype]) for tensor in tensors]
            wide = [tf.cast(word, tf.int32) if word.dtype == tf.int16 else word for word in words]
            copies = zip(by_dtype(add, wide, call), tensors, strict=True)
            return [tf.bitcast(tf.cast(c, _INTEGERS[t.dtype]), t.dtype) for c, t in copies]

    def _fused_sum(
        self, tensors: list[Tensor], call: Call, device: str, zeros: bool = False
    ) -> list[Tensor]:
        vectors = [t if t.shape.rank == 1 else tf.reshape(t, [-1]) for t in tensors]
        if not any(vector.shape[0] for vector in vectors):  # the op refuses an empty tensor
            is_empty = tf.reduce_all([tf.size(vector, tf.int64) == 0 for vector in vectors])
            vectors.append(tf.zeros([tf.cast(is_empty, tf.int32)], tensors[0].dtype))
        fused = tf.concat(vectors, 0)
        total = self._collective("sum", tf.zeros_like(fused) if zeros else fused, call, device)
        sizes = [vector.shape[0] for vector in vectors]
        if None in sizes:
            sizes = tf.stack([tf.size(vector, tf.int64) for vector in vectors])
        parts = tf.split(total, sizes, num=len(vectors)) if len(vectors) > 1 else [total]
        sums = [tf.reshape(part, shape_of(t)) for part, t in zip(parts, tensors, strict=False)]
        for result, tensor in zip(sums, tensors, strict=True):
            result.set_shape(tensor.shape)
        return sums

    def _collective(self, kind: str, vector: Tensor, call: Call, device: str) -> Tensor:
        # TensorFlow remembers one type and length for each key, so the key depends on both. It
        # uses the length at run time: what is known of it while tracing differs among workers.
        base = zlib.crc32(f"{kind} {vector.dtype.name} {call.name}".encode())
        with tf.device(device):  # or the vector would be copied to the host to be measured
            size = tf.size(vector, tf.int64)
        with tf.device(HOST):
            key = (size * 1_000_003 + base) % (1 << 31)
            key = tf.cast(key, tf.int32) + call.zero
        # NCCL deadlocks unless all workers launch in one order, which a shared token gives.
        token = self._nccl_order if device == _GPU else call.mark
        return self._op(kind, vector.dtype, device)(vector, key, token.handle)

    def _trace_op(self, kind: str, dtype: Any, device: str) -> Any:
        def collective(vector: Tensor, key: Tensor, token: Tensor) -> Tensor:
            arguments = {
                "input": vector,
                "group_size": self.size,
                "group_key": _GROUP_KEYS[device],
                "instance_key": key,
                "ordering_token": [token],
                "communication_hint": "nccl" if device == _GPU else "ring",
            }
            with tf.device(device):
                if kind == "rows":
                    arguments["input"] = tf.reshape(vector, [self.size, -1])
                    arguments["communication_hint"] = "nccl" if device == _GPU else "auto"
                    return tf.raw_ops.CollectiveAllToAllV2(**arguments)
                if kind != "sum":
                    return tf.raw_ops.CollectiveGatherV2(**arguments)
                return tf.raw_ops.CollectiveReduceV2(
                    merge_op="Add", final_op="Id", max_subdivs_per_device=_SUBDIVISIONS, **arguments
                )

        # Inlined in a loop, the op would be matched by the loop's name and iteration as well.
        apart = {"_noinline": True}
        specs = [tf.TensorSpec([None], dtype), tf.TensorSpec([], tf.int32)]
        function = tf.function(collective, autograph=False, experimental_attributes=apart)
        with tf.init_scope():
            return function.get_concrete_function(*specs, tf.TensorSpec([], tf.resource))


def _rounded_up(size: Tensor) -> Tensor:
    """At most a sixteenth above `size`, and one of few values: each value needs its own key."""
    steps = tf.constant([1 << bits for bits in range(4, 48)], tf.int64)
    step = tf.reduce_max(tf.where(steps * 16 <= size, steps, steps[0]))
    return (size // step + 1) * step


def _start_behind_gate(placement: Placement) -> None:
    """TensorFlow's server listens on all interfaces whatever its address, and runs any graph."""
    port = firewall.everywhere(placement.addresses[placement.rank][1])
    try:
        firewall.Gate(port, placement.admitted or ())
    except OSError as error:
        raise JobError(
            f"Rank {placement.rank} cannot listen on port {port.number}: {error.strerror}."
        ) from error
    with variable_set("TF_GRPC_REUSE_PORT", "true"):
        start_server(placement.addresses, placement.rank)
    if placement.on_one_host:
        firewall.keep_to_loopback(port)


def start_server(addresses: Sequence[Address], rank: int) -> None:
    """Starts this worker's gRPC server. This engine uses private API only here.

    The public way, `MultiWorkerMirroredStrategy`, adds a health check that cannot be configured,
    and that ends the job when a worker pauses for a few seconds.
    """
    from tensorflow.python.eager import context

    state = context.context()
    try:
        state.configure_collective_ops(
            collective_leader="/job:worker/replica:0/task:0",
            scoped_allocator_enabled_ops=(),
            device_filters=(f"/job:worker/task:{rank}",),
        )
    except (RuntimeError, ValueError) as error:
        raise JobError(
            "TensorFlow's engine must start before TensorFlow runs anything. Call kp.init() "
            "before making any tensor, model, dataset or distribution strategy."
        ) from error
    config = state.config
    config.experimental.recv_buf_max_chunk = -1  # or each message is copied in 4 KB pieces
    workers = list(map(spell, addresses))
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec({"worker": workers}).as_cluster_def(),
        default_session_config=config,
        job_name="worker",
        task_index=rank,
        protocol="grpc",
    )
    try:
        state.enable_collective_ops(server)
        state.ensure_initialized()
    except tf.errors.OpError as error:
        raise JobError(f"Rank {rank} cannot listen at {workers[rank]}: {error.message}") from error
