"""What the layers share: their `data_format` and their types. TensorFlow keeps channels last by default, ONNX first."""

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.frontends.mlir.tf.lowering import Lowering
from bridge.frontends.signatures import Ints
from bridge.frontends.tensorflow.checks import require, require_floats, require_rank
from bridge.frontends.tensorflow.windows import Window
from bridge.hub.values import dtype_of

_CHANNELS_FIRST = ("NCHW", "NCDHW", "CHANNELS_FIRST")
_CHANNELS_LAST = ("NHWC", "NDHWC", "CHANNELS_LAST")


class Layout:
    """An operator's `data_format`, which orders its tensors and its lists of strides, sizes and paddings."""

    def __init__(self, b: Lowering, data_format: str, rank: int) -> None:
        if data_format not in _CHANNELS_FIRST + _CHANNELS_LAST:
            raise UnsupportedError(f"its data_format {data_format!r} is not handled; export the model with NHWC")
        self.b, self.rank, self.is_last = b, rank, data_format in _CHANNELS_LAST
        self.channels = rank - 1 if self.is_last else 1
        self.spatial = slice(1, rank - 1) if self.is_last else slice(2, rank)

    def enter(self, x: ir.Value) -> ir.Value:
        require_rank(x, self.rank, "input")
        return self.b.channels_first(x) if self.is_last else x

    def leave(self, x: ir.Value) -> ir.Value:
        return self.b.channels_last(x) if self.is_last else x

    def window(self, kernel: Ints, strides: Ints, dilations: Ints, padding: str, explicit: Ints) -> Window:
        pairs = list(zip(self.spatial_amounts(explicit[::2], 0), self.spatial_amounts(explicit[1::2], 0), strict=True))
        return Window(
            kernel,
            self.spatial_amounts(strides),
            self.spatial_amounts(dilations),
            pairs if padding == "EXPLICIT" else padding,
        )

    def spatial_amounts(self, amounts: Ints, neutral: int = 1) -> Ints:
        """The spatial entries of a list that has one for each axis."""
        amounts = amounts or [neutral] * self.rank
        require(len(amounts) == self.rank, f"its strides, sizes and paddings should cover {self.rank} axes")
        if amounts[0] != neutral or amounts[self.channels] != neutral:
            raise UnsupportedError("its window moves along the batch or the channels; reshape them into a spatial axis")
        return amounts[self.spatial]


def require_kernels(*operands: ir.Value) -> None:
    """A type that the targets have convolution and pooling kernels for."""
    require_floats(*operands)
    if dtype_of(operands[0]) == np.float64:
        raise UnsupportedError("no target computes it in float64; export the model in float32")
