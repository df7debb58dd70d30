"""NaN, infinities, saturation and long sums: where ONNX's nearest operator computes something else."""

import itertools

import numpy as np
import pytest

from bridge.tosa.graph import DType
from bridge.tosa.operators import OPERATORS
from tests.frontends.tosa.both import agree, assert_close, converted, saved, spread
from tests.tosa.graphs import NAN, RESCALING, UNPADDED, Sketch, const, shape

SPECIAL = [np.nan, -np.inf, np.inf, -1.5, 0.0, 2.0]


def comparing(dtype, values, mode):
    """Each operator that has a nan_mode, on every run of three of the values."""
    s, nan = Sketch(), {"nan_mode": mode}
    triples = np.array(list(itertools.product(values, repeat=3))).astype(DType(dtype).numpy)
    inputs = [triples, triples[:, ::-1].copy(), triples.reshape(1, -1, 3, 1)]
    x, y, image = (s.input(dtype, *each.shape) for each in inputs)
    s.op("ARGMAX", x, to="int32", axis=1, **nan)
    s.op("MAX_POOL2D", image, kernel=(1, 3), stride=(1, 1), pad=(0, 0, 1, 1), **nan)
    if "fp8" not in dtype:
        for kind in ("MAXIMUM", "MINIMUM"):
            s.op(kind, x, y, **nan)
        for kind in ("REDUCE_MAX", "REDUCE_MIN"):
            s.op(kind, x, axis=1, **nan)
        for low, high in const([[-1, 1], [-np.inf, np.inf], [0, np.inf]], dtype).data:
            s.op("CLAMP", x, min_val=low, max_val=high, **nan)
    return s.graph(), inputs


@pytest.mark.parametrize("mode", ["PROPAGATE", "IGNORE"])
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16", "fp8e4m3", "fp8e5m2"])
def test_strict_nan_gives_each_nan_mode(dtype, mode, tmp_path):
    agree(*comparing(dtype, SPECIAL, mode), tmp_path, exact=True, strict_nan=True)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_ignoring_nan_needs_no_option(dtype, tmp_path):
    agree(*comparing(dtype, SPECIAL, "IGNORE"), tmp_path, exact=True)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_infinities_need_no_option(dtype, tmp_path):
    graph, inputs = comparing(dtype, SPECIAL[1:], "PROPAGATE")
    del graph.main.outputs[1]  # onnxruntime pools a window of nothing but -inf to the lowest finite number
    agree(graph, inputs, tmp_path, exact=True)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_functions_at_zero_and_infinity(dtype, tmp_path):
    s, values = Sketch(), const([*SPECIAL, -0.0], dtype).data
    x = s.input(dtype, len(values))
    for kind in "ABS CEIL ERF EXP FLOOR LOG RECIPROCAL RSQRT SIGMOID TANH SIN COS".split():  # noqa: SIM905
        s.op(kind, x)
    agree(s.graph(), [values], tmp_path)


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp8e4m3", "fp8e5m2", "fp32"])
def test_casts_of_every_bit_pattern(dtype, tmp_path):
    held = DType(dtype).numpy
    if dtype == "fp32":  # every bf16, and the numbers halfway to the next and on both sides of that
        values = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | np.uint32([0, 0x7FFF, 0x8000, 0x8001])).view(held)
    else:
        values = np.arange(256**held.itemsize).astype(f"u{held.itemsize}").view(held)
    with np.errstate(invalid="ignore"):
        values = values[~np.isnan(values)]  # its cast to an integer is undefined
    s = Sketch()
    x = s.input(dtype, len(values))
    for source, to in OPERATORS["CAST"].modes:
        if source is DType(dtype) and to is not DType.INT64:
            s.op("CAST", x, to=to)
    agree(s.graph(), [values], tmp_path, exact=True)


@pytest.mark.parametrize("narrow", ["fp16", "bf16", "fp8e4m3", "fp8e5m2", "int8"])
def test_a_cast_there_and_back_still_rounds(narrow, tmp_path):
    s = Sketch()
    x = s.input("fp32", 64)
    y = s.op("CAST", s.op("CAST", s.op("ABS", x), to=narrow), to="fp32")
    agree(s.graph(s.op("SUB", y, x)), [spread(np.random.default_rng(0), "fp32", 64)], tmp_path, exact=True)


@pytest.mark.parametrize("rounding", ["SINGLE_ROUND", "DOUBLE_ROUND"])
def test_rescale_on_both_sides_of_each_tie(rounding, tmp_path):
    s, zero = Sketch(), const([0], "int32")
    values = np.arange(-600, 600, dtype=np.int32)
    x = s.input("int32", len(values))
    for multiplier, shift in itertools.product([2**30, 2**30 + 1, 2**31 - 1], [30, 31, 32, 33, 38]):
        scale = const([multiplier], "int32"), const([shift], "int8")
        s.op("RESCALE", x, *scale, zero, zero, **RESCALING | {"rounding_mode": rounding})
    agree(s.graph(), [values], tmp_path)


@pytest.mark.parametrize(("dtype", "to"), [("int8", "int32"), ("int16", "int48")])
def test_long_sums_of_extremes_do_not_saturate(dtype, to, tmp_path):
    depth, s = 33_000 if dtype == "int8" else 70_000, Sketch()
    ends = np.iinfo(DType(dtype).numpy)
    values = np.repeat(np.array([ends.min, ends.max], ends.dtype), depth).reshape(1, 2, 1, depth)
    x, weights = s.input(dtype, *values.shape), const(np.repeat([-128, 127], depth).reshape(2, 1, 1, depth), "int8")
    zeros = const([127 * (dtype == "int8")], dtype), const([-128], "int8")
    s.op("CONV2D", x, weights, const([0], to), *zeros, to=to, acc_type=DType(to), **UNPADDED)
    rows, columns = s.op("RESHAPE", x, shape(1, 2, depth)), s.op("RESHAPE", x, shape(1, depth, 2))
    s.op("MATMUL", rows, columns, zeros[0], zeros[0], to=to)
    graph = s.graph(s.operators[0].outputs[0], s.operators[-1].outputs[0])
    agree(graph, [values], tmp_path)


def test_a_wide_int16_average_rounds_as_its_fixed_point_reciprocal_does(tmp_path):
    """Just short of a tie, and far from 0, the reciprocal's error decides."""
    side, s, zero = 201, Sketch(), const([0], "int16")
    values = np.full((side * side, 4), [32000, -32000, 32000, 3], np.int16)
    values[: side * side // 2] += np.int16([1, -1, 0, 1])
    x = s.input("int16", 1, side, side, 4)
    s.op("AVG_POOL2D", x, zero, zero, kernel=(side, side), stride=(1, 1), pad=(0,) * 4, acc_type=DType.INT32)
    agree(s.graph(), [values.reshape(x.shape)], tmp_path)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int8"])
def test_padding_before_a_pool_counts(dtype, tmp_path):
    """No optimizer may merge the two, since a pool's own padding is not a 0."""
    s, zero = Sketch(), const([0], dtype)
    x, window = s.input(dtype, 1, 4, 4, 2), {"kernel": (3, 3), "stride": (1, 1)}
    outputs = []
    for pad in ((0,) * 4, (1,) * 4):
        first, second = (s.op("PAD", x, shape(0, 0, 1, 1, 1, 1, 0, 0), zero) for _ in "12")
        outputs.append(s.op("MAX_POOL2D", first, pad=pad, **window, **NAN))
        accumulator = DType.INT32 if dtype == "int8" else DType.FP32
        outputs.append(s.op("AVG_POOL2D", second, zero, zero, pad=pad, acc_type=accumulator, **window))
    agree(s.graph(*outputs), [spread(np.random.default_rng(0), dtype, *x.shape, within=(-9, -1))], tmp_path)


def test_int64_keeps_all_its_bits(tmp_path):
    """The reference model runs little of the 1.1 draft's int64, so NumPy gives the answers."""
    s, rng = Sketch(), np.random.default_rng(0)
    a, b = rng.integers(-(2**60), 2**60, (2, 4, 6)) >> np.arange(0, 60, 10)
    n = rng.integers(0, 64, a.shape)
    n[0] = 63
    x, y, amount = (s.input("int64", *a.shape) for _ in "xyn")
    rounded = [(int(v) + (1 << int(k) >> 1)) >> int(k) for v, k in zip(a.flat, n.flat, strict=True)]
    wanted = {
        s.op("ADD", x, y): a + b,
        s.op("MUL", x, y, const([0], "int8")): a * b,
        s.op("MAXIMUM", x, y, **NAN): np.maximum(a, b),
        s.op("MINIMUM", x, y, **NAN): np.minimum(a, b),
        s.op("REDUCE_SUM", x, axis=1): a.sum(1, keepdims=True),
        s.op("REDUCE_MAX", x, axis=1, **NAN): a.max(1, keepdims=True),
        s.op("ARGMAX", x, to="int64", axis=0, **NAN): a.argmax(0),
        s.op("LOGICAL_LEFT_SHIFT", x, amount): a << n,
        s.op("LOGICAL_RIGHT_SHIFT", x, amount): (a.view("u8") >> n.view("u8")).view("i8"),
        s.op("ARITHMETIC_RIGHT_SHIFT", x, amount, round=False): a >> n,
        s.op("ARITHMETIC_RIGHT_SHIFT", x, amount, round=True): np.reshape(rounded, a.shape),
        s.op("CLZ", x): np.reshape([64 - int(v).bit_length() for v in a.view("u8").flat], a.shape),
        s.op("CAST", x, to="int32"): a.astype(np.int32),
    }
    got = converted(saved(s.graph(*wanted), tmp_path))(a, b, n)
    for ours, theirs, op in zip(got, wanted.values(), s.operators, strict=True):
        assert_close(ours, theirs, label=str(op))
