"""Fuses small tensors, so that a collective's latency is paid once for many of them."""

import math
from collections.abc import Sequence

import tensorflow as tf

from kerasperf.distribute.engine import Tensor

# A tensor of this size travels alone: copying it into a bucket would cost more than it saves.
ALONE_BYTES = 256 * 2**10
BUCKET_BYTES = 4 * 2**20


class Buckets:
    """A fixed packing of tensors with these shapes and types into flat buckets of one type."""

    def __init__(self, specs: Sequence[tf.TensorSpec]) -> None:
        self._shapes = [spec.shape.as_list() for spec in specs]
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self._members: list[list[int]] = []
        filling: dict[tf.DType, list[int]] = {}
        for index, spec in enumerate(specs):
            size = self._sizes[index] * spec.dtype.size
            if size >= ALONE_BYTES:
                self._members.append([index])
                continue
            members = filling.get(spec.dtype)
            if members is None or self._size(members) * spec.dtype.size + size > BUCKET_BYTES:
                members = filling[spec.dtype] = []
                self._members.append(members)
            members.append(index)

    def pack(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [
            tf.concat([tf.reshape(tensors[index], [-1]) for index in members], 0)
            for members in self._members
        ]

    def unpack(self, buckets: Sequence[Tensor]) -> list[Tensor]:
        tensors: list[Tensor] = [None] * len(self._shapes)
        for members, bucket in zip(self._members, buckets, strict=True):
            pieces = tf.split(bucket, [self._sizes[index] for index in members])
            for index, piece in zip(members, pieces, strict=True):
                tensors[index] = tf.reshape(piece, self._shapes[index])
        return tensors

    def _size(self, members: Sequence[int]) -> int:
        return sum(self._sizes[index] for index in members)
