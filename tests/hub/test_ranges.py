"""Every value that onnxruntime computes lies inside the range that the analysis gives it."""

import numpy as np
import pytest

from bridge.hub.builder import Builder
from bridge.hub.composites import bits, linear, scaling
from bridge.hub.origin import Origin
from bridge.hub.ranges import Range, Ranges
from bridge.hub.tensors import Port
from bridge.hub.values import constant, dtype_of, shape_of
from tests.passes.harness import _as_onnx, _run, hub_of

INT8, INT16, INT32 = map(np.dtype, (np.int8, np.int16, np.int32))


def learned(hub):
    ranges = Ranges()
    for node in hub.graph:
        ranges.learn(node)
    return ranges


def every_operator(b, random, x, y):
    """`x` and `y` are int32 of shape [64, 4], and have small ranges of their own."""

    def numbers(dtype, *shape):
        return constant(random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape), dtype)

    divisor = b.op("Where", b.op("Equal", y, 0), b.op("Add", y, 1), y)
    yield from (b.op(kind, x, y) for kind in ("Add", "Sub", "Mul", "Max", "Min"))
    yield from (b.op(kind, x) for kind in ("Abs", "Neg", "Relu", "Sign"))
    yield from (b.op("Div", x, divisor), b.op("Mod", x, divisor), b.op("Mod", x, divisor, fmod=1))
    yield from (b.op(kind, x, number) for kind in ("Div", "Mod") for number in (3, -3))
    yield from (b.op(kind, x, [1]) for kind in ("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"))
    yield from (b.op(kind, x, axis=1) for kind in ("ArgMax", "ArgMin"))
    yield from b.node("TopK", [x, constant([2], np.int64)], [(INT32, (64, 2)), (np.dtype(np.int64), (64, 2))], {})
    yield from (b.op("Concat", x, y, axis=0), b.op("Pad", x, [1, 0, 0, 0]), b.transpose(x, [1, 0]))
    yield b.op("Clip", x, b.op("ReduceMin", y, keepdims=0), 9)
    yield b.op("MatMul", x, b.transpose(y, [1, 0]))
    yield b.cast(b.op("Floor", b.op("Clip", b.op("Mul", b.cast(x, np.float32), 0.7), -3.5, 6.5)), np.int64)
    real = b.op("Mul", b.cast(x, np.float32), 0.7)
    yield scaling.round_cast(b, b.op("Min", b.op("Max", real, np.float32([-2.6, 0, 1, -1])), 4.6), INT32)
    yield from (bits.shift_right(b, x, constant([0, 1, 2, 3], np.int32), mode) for mode in ("floor", "round"))
    multiplier = random.integers(2**30, 2**31, 4).astype(np.int32)
    for rounding in ("SINGLE_ROUND", "DOUBLE_ROUND"):
        yield scaling.rescale(b, x, multiplier, np.int8([30, 31, 32, 33]), INT8, output_zp=-5, rounding=rounding)
    yield scaling.table(b, b.cast(x, INT8), numbers(INT8, 256))
    yield scaling.table(b, b.cast(b.op("Mul", x, 50), INT16), numbers(INT16, 513))
    yield linear.int_matmul(b, b.cast(x, INT8), numbers(INT8, 4, 3), input_zp=3, weight_zp=-2)


@pytest.mark.parametrize("seed", range(12))
def test_values_lie_inside_their_ranges(seed):
    random = np.random.default_rng(seed)
    hub = hub_of("(int32[64, 4] x, int32[64, 4] y) => (int32[64, 4] z) { z = Add(x, y) }")
    b = Builder(hub.graph, Origin("test", "ranges"))
    limits = np.sort(random.integers(-20, 21, (2, 2))).tolist()
    x, y = (b.op("Clip", value, *pair) for value, pair in zip(hub.graph.inputs, limits, strict=True))
    results = list(every_operator(b, random, x, y))
    hub.graph.outputs.extend([*results, b.cast(b.op("Mul", x, 100), INT8)])  # the last may wrap around
    hub.outputs[1:] = [Port(f"r{i}", dtype_of(v), shape_of(v)) for i, v in enumerate(hub.graph.outputs[1:])]
    ranges = learned(hub)

    # Half of the inputs lie beyond their limits, so that the ends of the ranges meet.
    inputs = [random.integers(2 * low - high - 1, 2 * high - low + 2, (64, 4), np.int32) for low, high in limits]
    for value, actual in zip(hub.graph.outputs, _run(_as_onnx(hub), inputs), strict=True):
        assert Range.of_data(actual).within(ranges.of(value)), value.producer().op_type
    for value in results:
        assert dtype_of(value) == INT8 or ranges.of(value) != Range.of_type(dtype_of(value)), value.producer().op_type


def test_index_arithmetic_has_tight_ranges():
    hub = hub_of("""(float[4, 9] x) => (int64[4] flat, int64[4] row, int64[4] column)
        <int64 four = {4}, int64 three = {3}, int64[4] places = {0, 1, 2, 3}> {
        best = ArgMax<axis = 1, keepdims = 0>(x)
        start = Mul(best, four)
        flat = Add(start, places)
        row = Div(flat, three)
        column = Mod(flat, three)
    }""")
    assert [*map(learned(hub).of, hub.graph.outputs)] == [Range(0, 35), Range(0, 11), Range(0, 2)]
