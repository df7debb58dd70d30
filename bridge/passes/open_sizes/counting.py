"""Positions along an axis of an open size, held in float32."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.semantics import add_hints
from bridge.hub.symbols import Size, least, most
from bridge.hub.values import FLOAT32, constant, data_of, symbolic_constant

LARGEST_POSITION = 2**20  # so that sums of a few positions stay exact, and a coordinate between -1 and 1 names each
_MOST_CROPS = 4


def is_few(indices: ir.Value) -> bool:
    """Whether the indices are so few constants, such as that of the last token, that a Crop for each takes them."""
    return (data := data_of(indices)) is not None and data.size <= _MOST_CROPS


def as_float(size: Size) -> ir.Value:
    return symbolic_constant(size, FLOAT32)


def count_to(b: Builder, size: Size) -> ir.Value:
    """The floats 0, 1, and so on, up to but without `size`."""
    return b.op("Range", constant(0, FLOAT32), as_float(size), 1)


def as_integers(b: Builder, floats: ir.Value, ends: Sequence[Size], dtype: np.dtype | type = np.int64) -> ir.Value:
    """Casts whole numbers that lie between the `ends`. The Clip changes none, but shows their range to later passes."""
    integers = b.cast(b.op("Clip", floats, min(map(least, ends)), max(map(most, ends))), dtype)
    if (cast := integers.producer()) is not None:
        add_hints(cast, is_whole=True)
    return integers
