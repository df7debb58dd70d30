"""Composites that some target runs as one layer, and ONNX expresses as several."""

import numpy as np
import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.composites.expansions import EXPANSIONS
from bridge.hub.model import COMPOSITE_DOMAIN
from bridge.hub.values import dtype_of, shape_of


def silu(b: Builder, x: ir.Value) -> ir.Value:
    """`x * sigmoid(x)`, also called Swish."""
    return b.composite("SiLU", [x], (dtype_of(x), shape_of(x)))


def lookup(b: Builder, x: ir.Value, entries: np.ndarray, first: int) -> ir.Value:
    """`entries[x - first]`, for whole numbers held as floats."""
    return b.composite("Lookup", [x, entries], (entries.dtype, shape_of(x)), first=first)


def fft2d(b: Builder, real: ir.Value, imaginary: ir.Value | None, *, inverse: bool = False) -> list[ir.Value]:
    """Over the last two of three axes, never normalized. Of a real signal, only the first half is returned."""
    batch, height, width = shape_of(real)
    if imaginary is None and width is not None:
        width = width // 2 + 1
    results = [(dtype_of(real), (batch, height, width))] * 2
    return b.node("Fft2d", [real, imaginary], results, {"inverse": inverse}, COMPOSITE_DOMAIN)


def gather_rows(b: Builder, values: ir.Value, indices: ir.Value) -> ir.Value:
    """`values[n, indices[n, w]]`."""
    return b.op("GatherND", values, b.op("Unsqueeze", b.cast(indices, np.int64), [2]), batch_dims=1)


def scatter_rows(b: Builder, values: ir.Value, indices: ir.Value, rows: ir.Value) -> ir.Value:
    """`values`, with `values[n, indices[n, w]] = rows[n, w]`."""
    return b.composite("ScatterRows", [values, indices, rows], (dtype_of(values), shape_of(values)))


@EXPANSIONS.register("SiLU")
def _silu(b: Builder, x: ir.Value) -> ir.Value:
    return b.op("Mul", x, b.op("Sigmoid", x))


@EXPANSIONS.register("Lookup")
def _lookup(b: Builder, x: ir.Value, entries: ir.Value, *, first: int) -> ir.Value:
    return b.op("Gather", entries, b.cast(b.offset(x, -first), np.int32))


@EXPANSIONS.register("Fft2d")
def _fft2d(b: Builder, real: ir.Value, imaginary: ir.Value | None = None, *, inverse: int) -> list[ir.Value]:
    # ONNX's inverse divides by the size. Swapping the parts before and after a forward transform does not.
    parts = [part for part in ((imaginary, real) if inverse else (real, imaginary)) if part is not None]
    signal = b.op("Concat", *(b.op("Unsqueeze", part, [3]) for part in parts), axis=3)
    signal = b.op("DFT", signal, None, np.int64(2), onesided=imaginary is None)
    signal = b.op("DFT", signal, None, np.int64(1))
    results = [b.op("Gather", signal, np.int64(part), axis=3) for part in ((1, 0) if inverse else (0, 1))]
    if imaginary is None:  # onnxruntime leaves rounding noise where symmetry makes the spectrum real
        rows, columns = (_own_mirror(b, real, results[1], axis) for axis in (1, 2))
        results[1] = b.op("Where", b.op("And", b.op("Unsqueeze", rows, [1]), columns), 0, results[1])
    return results


def _own_mirror(b: Builder, signal: ir.Value, spectrum: ir.Value, axis: int) -> ir.Value:
    """Which frequencies along an axis equal their negatives: 0, and half the signal's length."""
    length, count = (b.op("Gather", b.shape(x), np.int64(axis)) for x in (signal, spectrum))
    return b.op("Equal", b.op("Mod", b.op("Mul", b.op("Range", np.int64(0), count, 1), 2), length), 0)


@EXPANSIONS.register("ScatterRows")
def _scatter_rows(b: Builder, values: ir.Value, indices: ir.Value, rows: ir.Value) -> ir.Value:
    spread = b.op("Expand", b.op("Unsqueeze", indices, [2]), b.shape(rows))
    return b.op("ScatterElements", values, spread, rows, axis=1)
