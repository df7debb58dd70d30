"""Describes a normalization apart from any operator, and builds or reads the one operator that holds it."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.shapes import inverse
from bridge.hub.values import (
    LARGEST_FLOAT32,
    data_of,
    input_at,
    inputs_of,
    perm_of,
    private_producer,
    producer,
    rank_of,
    shape_of,
)

_NORMS = "InstanceNormalization", "LayerNormalization", "RMSNormalization"


class Abilities(NamedTuple):
    """Which norms the target wants fused."""

    rms: bool  # it has RMSNormalization
    any_axes: bool  # it gains from a norm even where that needs a Transpose on each side
    only_inner_channels: bool = False  # it asks just for the norms of each channel, where channels are not axis 1


class Norm(NamedTuple):
    x: ir.Value
    axes: list[int]
    epsilon: float
    is_centred: bool
    gain: np.ndarray = np.ones(())
    bias: np.ndarray = np.zeros(())
    cancels: bool = False  # its variance is the difference of two numbers that may be far larger

    @property
    def kept(self) -> list[int]:
        """The other axes."""
        return [axis for axis in range(rank_of(self.x)) if axis not in self.axes]


def existing(value: ir.Value) -> Norm | None:
    """A norm that only one node reads, with the Transposes that `build` may have put around it."""
    back = private_producer(value, "Transpose")
    node = private_producer(back.inputs[0] if back else value, *_NORMS)
    if node is None or len(node.outputs) > 1 or any(data_of(each) is None for each in inputs_of(node)[1:]):
        return None
    x, rank = inputs_of(node)[0], rank_of(value)
    gain, bias = (np.zeros(()) if (each := data_of(input_at(node, index))) is None else each for index in (1, 2))
    if node.op_type == "InstanceNormalization":
        first, gain, bias = 2, *(each.reshape([-1] + [1] * (rank - 2)) for each in (gain, bias))
    else:
        first = node.attributes.get_int("axis", -1) % rank
    epsilon, is_centred = node.attributes.get_float("epsilon", 1e-5), node.op_type != "RMSNormalization"
    if back is None:
        return Norm(x, list(range(first, rank)), epsilon, is_centred, gain, bias)
    turn, perm = producer(x, "Transpose"), perm_of(back)
    if turn is None or tuple(perm_of(turn)) != inverse(perm):
        return None
    gain, bias = (_with_rank(each, rank).transpose(perm) for each in (gain, bias))
    return Norm(inputs_of(turn)[0], sorted(perm_of(turn)[first:]), epsilon, is_centred, gain, bias)


def build(able: Abilities, b: Builder, norm: Norm, like: ir.Value) -> ir.Value | None:
    """The norm in the place of `like`. A gain and a bias that its operator cannot hold follow it."""
    if (result := as_layer(able, b, norm, like)) is not None:
        return result
    if (result := as_layer(able, b, norm._replace(gain=np.ones(()), bias=np.zeros(())), like)) is None:
        return None
    result = b.op("Mul", result, norm.gain.astype(np.float32))
    return b.op("Add", result, norm.bias.astype(np.float32)) if norm.bias.any() else result


def as_layer(able: Abilities, b: Builder, norm: Norm, like: ir.Value) -> ir.Value | None:
    """None unless one operator holds the gain and the bias."""
    x, kept = norm.x, norm.kept
    if shape_of(like) != shape_of(x) or not (norm.is_centred or (able.rms and not norm.bias.any())):
        return None
    perm, is_per_channel = kept + norm.axes, norm.is_centred and len(kept) == 2 and kept[0] == 0
    # Along an outer axis runtimes all sum in one order, so the operators repeat even the digits that the source loses.
    if perm != sorted(perm) and (norm.cancels or not able.any_axes):
        return None
    if able.only_inner_channels and not (is_per_channel and kept[1] > 1):
        return None
    affine, per_channel = along(norm, norm.axes), along(norm, kept[1:]) if is_per_channel else None
    if per_channel is not None and (len(norm.axes) > 1 or affine is None):
        result = b.op("InstanceNormalization", b.transpose(x, perm), *per_channel, epsilon=norm.epsilon)
        return b.transpose(result, inverse(perm))
    if affine is None:
        return None
    kind, operands = ("LayerNormalization", affine) if norm.is_centred else ("RMSNormalization", affine[:1])
    result = b.op(kind, b.transpose(x, perm), *operands, axis=-len(norm.axes), epsilon=norm.epsilon)
    return b.transpose(result, inverse(perm))


def _with_rank(data: np.ndarray, rank: int) -> np.ndarray:
    return data.reshape((1,) * (rank - data.ndim) + data.shape)


def along(norm: Norm, axes: list[int]) -> list[np.ndarray] | None:
    """The gain and the bias in the shape of these axes, if they are finite and vary along no other."""
    sizes, found = [shape_of(norm.x)[axis] or 0 for axis in axes], []
    for data in (norm.gain, norm.bias):
        data = _with_rank(data, rank_of(norm.x))
        own = data[tuple(slice(None if axis in axes else 1) for axis in range(data.ndim))]
        if 0 in sizes or (own != data).any() or not (np.abs(own) < LARGEST_FLOAT32).all():
            return None
        found.append(np.broadcast_to(own.reshape([own.shape[axis] for axis in axes]), sizes).astype(np.float32))
    return found
