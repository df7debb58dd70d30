"""Other ways to state a TOSA convolution, with the same result."""

import math
from collections.abc import Sequence

import numpy as np

from bridge.backends.tosa.blocks import BlockBuilder, dims
from bridge.tosa.graph import Tensor

PLAIN_WINDOW: dict[str, Sequence[int]] = {"pad": (0, 0, 0, 0), "stride": (1, 1), "dilation": (1, 1)}


def padded(e: BlockBuilder, x: Tensor, pad: Sequence[int], filler: Tensor) -> Tensor:
    """The image `x` with the padding of a window around it. A negative amount crops."""
    pairs = np.array([(0, 0), *np.reshape(pad, (-1, 2)), (0, 0)])
    x = e.pad(x, np.maximum(pairs, 0).tolist(), filler)
    crops = np.maximum(-pairs, 0)
    return e.slice(x, crops[:, 0].tolist(), (dims(x) - crops.sum(axis=1)).tolist())


def untransposed(
    e: BlockBuilder, x: Tensor, weight: Tensor, filler: Tensor, *, out_pad: Sequence[int], stride: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The image and the weights of the plain CONV2D, without padding, that equals a TRANSPOSE_CONV2D."""
    assert weight.data is not None
    pad = []
    for axis, step in enumerate(stride, 1):
        before, length, after = dims(x)[:axis], dims(x)[axis], dims(x)[axis + 1 :]
        rows = e.pad(e.reshape(x, [-1, 1, math.prod(after)]), [(0, 0), (0, step - 1), (0, 0)], filler)
        x = e.reshape(rows, [*before, length * step, *after])
        reach = dims(weight)[axis] - 1
        pad += [reach + out_pad[2 * axis - 2], reach + out_pad[2 * axis - 1] - (step - 1)]
    return padded(e, x, pad, filler), e.const(weight.data[:, ::-1, ::-1], weight.dtype, weight.name)
