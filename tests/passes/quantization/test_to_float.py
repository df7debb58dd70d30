"""Integer graphs in ncnn, against Arm's reference model."""

import json
import shutil

import numpy as np
import pytest

import bridge
from bridge.files import open_model
from bridge.hub.ranges import Range
from bridge.hub.semantics import hints_of
from bridge.passes.quantization.to_float import _emulate, to_float
from bridge.passes.quantization.to_float.emulation import IntEmulator
from bridge.tosa.reading import read
from tests.frontends.tosa.both import saved
from tests.harness import MODELS, check, operators
from tests.networks import Network
from tests.passes.harness import _as_onnx, _run, hub_of, kinds
from tests.tosa.graphs import NAN, RESCALING, Sketch, const, shape


def rescale(s, x, ratios, to="int8", zeros=(0, 0), rounding="DOUBLE_ROUND", **flags):
    mantissas, exponents = np.frexp(np.atleast_1d(ratios))
    scale = const(np.rint(mantissas * 2**31), "int32"), const(31 - exponents, "int8")
    flags = RESCALING | {"rounding_mode": rounding, "per_channel": mantissas.size > 1} | flags
    return s.op("RESCALE", x, *scale, const([zeros[0]], x.dtype.value), const([zeros[1]], to), to=to, **flags)


def conv(s, random, x, zero_point, channels=8, bias=None, weight_zero=0):
    kernel = const(random.integers(-127, 128, (channels, 3, 3, x.shape[3])), "int8")
    bias = const(random.integers(-9000, 9000, channels) if bias is None else bias, "int32")
    window = {"pad": (1, 1, 1, 1), "stride": (1, 1), "dilation": (1, 1), "local_bound": False, "acc_type": bias.dtype}
    return s.op(
        "CONV2D", x, kernel, bias, const([zero_point], "int8"), const([weight_zero], "int8"), to="int32", **window
    )


def clamp(s, x, low, high):
    return s.op("CLAMP", x, min_val=np.int8(low), max_val=np.int8(high), **NAN)


@pytest.mark.parametrize("rounding", ["SINGLE_ROUND", "DOUBLE_ROUND"])
def test_rescale_rounds_ties_as_the_source_does(tmp_path, rounding):
    """With short multipliers float32 is exact, and ties abound."""
    random, s = np.random.default_rng(1), Sketch()
    x = s.input("int8", 400, 6)
    for _ in range(12):
        ratios = random.integers(1, 8, random.choice([1, 6])) / 2.0 ** random.integers(1, 7)
        zeros = random.integers(-128, 128, 2)
        rescale(s, x, ratios, zeros=zeros, rounding=rounding)
        clamp(s, rescale(s, x, ratios, zeros=zeros, rounding=rounding), zeros[1], 127)
    check(saved(s.graph(), tmp_path), "ncnn", exact=True)


def test_plain_integer_arithmetic_is_exact(tmp_path):
    s, no_shift = Sketch(), const([0], "int8")
    x, y = s.input("int8", 1, 9, 9, 4), s.input("int8", 1, 9, 9, 4)
    wide, other = s.op("CAST", x, to="int32"), rescale(s, y, 4, "int32", (-7, 0))
    total = s.op("SUB", s.op("MUL", wide, other, no_shift), s.op("ADD", wide, const([[[[77]]]], "int32")))
    s.op("CAST", total, to="int8")
    s.op("CAST", s.op("REDUCE_SUM", s.op("ABS", total), axis=1), to="fp32")
    for rounds in (False, True):
        s.op("ARITHMETIC_RIGHT_SHIFT", total, const([[[[1, 2, 3, 0]]]], "int32"), round=rounds)
    s.op("SELECT", s.op("GREATER", wide, other, to="bool"), s.op("MAXIMUM", wide, other, **NAN), total, to="int32")
    s.op("TABLE", x, const(np.random.default_rng(0).permutation(256) - 128, "int8"))
    s.op("ARGMAX", x, to="int32", axis=3, **NAN)
    s.op("CONCAT", s.op("PAD", x, shape(0, 0, 1, 0, 0, 0, 0, 0), const([-5], "int8")), clamp(s, y, -9, 9), axis=1)
    window = {"kernel": (2, 2), "stride": (1, 1), "pad": (1, 0, 0, 1)}
    s.op("MAX_POOL2D", x, **window, **NAN)
    s.op("AVG_POOL2D", x, const([3], "int8"), const([-20], "int8"), acc_type=total.dtype, **window)
    s.op("RESIZE", x, shape(4, 2, 4, 2), shape(-1, -1), shape(1, 1), to="int32", mode="BILINEAR")
    conv(s, np.random.default_rng(0), x, -100, weight_zero=9)
    check(saved(s.graph(), tmp_path), "ncnn", exact=True)


@pytest.mark.parametrize(("to", "quant"), [("ncnn", "exact"), ("ncnn", "float"), ("onnx", "float")])
def test_a_residual_block_with_a_dead_channel(tmp_path, to, quant):
    random, s = np.random.default_rng(2), Sketch()
    x = s.input("int8", 1, 8, 8, 8)
    total = conv(s, random, x, -3, bias=[2**30, *range(7)])
    y = rescale(s, total, [1e-8, *random.uniform(5e-4, 2e-3, 7)], zeros=(0, 11))
    terms = rescale(s, x, 2**19, "int32", (-3, 0)), rescale(s, rescale(s, y, 2**20, "int32", (11, 0)), 0.31, "int32")
    result = clamp(s, rescale(s, s.op("ADD", *terms), 1.3e-6, zeros=(0, -100)), -100, 127)
    conversion = check(saved(s.graph(result), tmp_path), to, quant=quant)
    assert conversion.report.legs[1].outputs[0].worst <= 1
    assert conversion.outputs[0].dtype == np.int8
    if (to, quant) == ("ncnn", "float"):
        assert operators(conversion) == {"BinaryOp": 3, "Convolution": 1, "Clip": 1, "Scale": 1}


def test_whole_weights_stay_one_byte_each_and_the_mask_keeps_them_exact(tmp_path):
    s = Sketch()
    result = rescale(s, conv(s, np.random.default_rng(3), s.input("int8", 1, 6, 6, 64), 0, channels=64), 2e-4)
    param, weights, _ = check(saved(s.graph(result), tmp_path), "ncnn").files
    assert weights.stat().st_size < 1.1 * 64 * 64 * 9
    assert all(line.endswith("31=87") for line in param.read_text().splitlines()[3:])


def test_unsigned_data_shows_in_the_manifest(tmp_path):
    s = Sketch()
    inner = rescale(s, s.input("int8", 50), 1, zeros=(0, -128), input_unsigned=True)
    result = rescale(s, inner, 0.5, zeros=(-128, 100), output_unsigned=True)
    manifest = json.loads(check(saved(s.graph(result), tmp_path), "ncnn", exact=True).files[2].read_text())
    assert [port["dtype"] for port in manifest["inputs"] + manifest["outputs"]] == ["uint8", "uint8"]


def test_integers_beyond_float32_are_refused_all_at_once(tmp_path):
    s = Sketch()
    x, word = s.input("int32", 4), s.input("int16", 4)
    results = s.op("ADD", x, x), s.op("MUL", word, word, const([0], "int8"), to="int32"), s.op("CLZ", x)
    with pytest.raises(bridge.UnsupportedError, match="24 bits") as refusal:
        check(saved(s.graph(*results), tmp_path), "ncnn")
    assert sorted(each.operator for each in refusal.value.blockers) == ["ADD", "CLZ", "MUL"]


@pytest.mark.parametrize("quant", ["exact", "qdq", "float"])
def test_codes_with_a_scale_travel_as_real_values(tmp_path, quant):
    n = Network()
    x = n.op("DequantizeLinear", n.input(1, 3, 9, 9, dtype=np.uint8), 0.02, np.uint8(100))
    kernel = n.op("DequantizeLinear", n.integers(5, 3, 3, 3), n.weights(5, low=1e-3, high=4e-3), axis=0)
    y = n.op("Softmax", n.qdq(n.op("Relu", n.op("Conv", x, kernel)), 0.01, -128), axis=1)
    n.op("QuantizeLinear", y, 1 / 256, np.int8(-128))
    conversion = check(n.save(tmp_path), "ncnn", quant=quant)
    assert [(port.scale, port.zero_point) for port in conversion.inputs + conversion.outputs] == [
        (np.float32(0.02), 100),
        (1 / 256, -128),
    ]


def test_the_trained_network_is_smaller_without_rounding(tmp_path):
    source = shutil.copy(MODELS / "digits_int8.tosa", tmp_path / "digits.tosa")
    exact, fast = (operators(check(source, "ncnn", quant=quant)) for quant in ("exact", "float"))
    assert exact["Softmax"] == fast["Softmax"] == 1
    assert "Permute" not in exact + fast
    assert fast.total() < exact.total() / 2


def test_a_chain_that_only_looks_like_a_softmax_is_refused(tmp_path):
    graph = read(open_model(MODELS / "digits_int8.tosa").data)
    last = [op for op in graph.main.operators if op.kind == "RESCALE"][-1]
    last.inputs[2] = const(last.inputs[2].data + 1, "int8")
    with pytest.raises(bridge.UnsupportedError, match="CLZ"):
        check(saved(graph, tmp_path), "ncnn")


@pytest.mark.parametrize(
    "build",
    [
        lambda n: n.op("Cast", n.op("Sub", n.input(9, dtype=np.int32), np.int32(1_700_000_000)), to=1),
        lambda n: n.op("Equal", n.op("Cast", n.input(9), to=6), np.int32(2**24 + 1)),
        lambda n: n.op("Sub", n.op("Cast", n.input(9, dtype=np.uint8), to=12), np.uint32(100)),
    ],
)
def test_large_integers_that_cancel_compare_or_wrap_are_refused(tmp_path, build):
    build(n := Network())
    with pytest.raises(bridge.UnsupportedError, match="24 bits"):
        check(n.save(tmp_path), "ncnn")


@pytest.mark.parametrize("kind", ["Add", "Sub"])
def test_a_sum_that_may_wrap_around_is_refused_even_if_only_its_sign_is_read(tmp_path, kind):
    """2^30 + 2^30 is negative in int32, and float32 holds both operands."""
    n = Network()
    total = n.op(kind, n.input(9, dtype=np.int32), n.input(9, dtype=np.int32))
    n.op("Cast", n.op("Clip", total, np.int32(-1), np.int32(1)), to=1)
    with pytest.raises(bridge.UnsupportedError, match="wrap around in int32"):
        check(n.save(tmp_path), "ncnn")


def test_clamped_operands_cannot_wrap_around(tmp_path):
    n = Network()
    x, y = (n.op("Clip", n.input(9, dtype=np.int32), np.int32(-999), np.int32(999)) for _ in "xy")
    n.op("Cast", n.op("Add", x, y), to=1)
    check(n.save(tmp_path), "ncnn", exact=True)


def test_an_index_may_be_a_sum(tmp_path):
    n = Network()
    n.op("Gather", n.weights(300, 4), n.op("Add", n.input(9, dtype=np.int32), np.int32(2)))
    check(n.save(tmp_path), "ncnn")


@pytest.mark.parametrize("rounding", ["SINGLE_ROUND", "DOUBLE_ROUND"])
@pytest.mark.parametrize(("ratio", "is_proved"), [(0.0123456, True), (1.23456e-5, False)])
def test_only_an_unproved_rounding_gets_the_note_on_ties(tmp_path, rounding, ratio, is_proved):
    random, s = np.random.default_rng(4), Sketch()
    total = conv(s, random, s.input("int8", 1, 12, 12, 48), 0)
    result = rescale(s, total, ratio * random.uniform(1, 2, 8), rounding=rounding)
    conversion = check(saved(s.graph(result), tmp_path), "ncnn", exact=is_proved)
    assert any("near a tie" in note for note in conversion.notes) != is_proved


def test_a_negative_scale_keeps_its_saturation(tmp_path):
    n = Network()
    n.qdq(n.input(64), -0.25)
    check(n.save(tmp_path), "ncnn", input_range=(-60, 60), exact=True)


EXAMPLE = """(int8[1] x) => (int32[1] result) <int32 addend = {28}, int32 factor = {3}> {
    a = Cast<to = 6>(x)
    b = Add(a, addend)
    c = Mul(b, factor)
    %s
}"""


def test_the_example_in_the_docstring():
    text = EXAMPLE % "result = Mul(c, a)"
    b = IntEmulator(hub_of(text).graph, rounds=True)
    results = [b.emulated[node.outputs[0]] for node in _emulate(b, everything=True)]
    assert [(each.scale, each.offset, each.range) for each in results] == [
        (1, 0, Range(-128, 127)),
        (1, 28, Range(-100, 155)),
        (3, 84, Range(-300, 465)),
        (3, 0, Range(-59520, 59055)),
    ]
    to_float(hub := hub_of(text), rounds=True)
    assert kinds(hub) == ["Add", "Mul", "Mul"]
    assert _run(_as_onnx(hub), [np.float32([100])])[0] == 38400


def test_the_square_of_that_example_stays_integer():
    to_float(hub := hub_of(EXAMPLE % "y = Mul(c, a) result = Mul(y, y)"), rounds=True)
    assert any("24 bits" in (hints_of(node).stays_integer or "") for node in hub.graph)
