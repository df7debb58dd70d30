"""Integer graphs in exact floats: bit for bit in onnxruntime, and within a flipped rounding in OpenVINO."""

import sys
from collections import Counter

import numpy as np
import pytest

from bridge.checking.native import onnx as onnxruntime
from bridge.files import open_model
from bridge.formats import load
from bridge.options import Options
from bridge.passes.constants import fold_constants
from bridge.passes.layout.transposes import choose_layouts
from bridge.passes.quantization.exact_floats import in_exact_floats
from bridge.passes.runner import Pass, run_passes
from bridge.tosa.graph import DType
from bridge.tosa.reading import read
from tests.frontends.tosa.both import reference, saved, spread
from tests.harness import MODELS
from tests.passes.harness import _as_onnx, kinds
from tests.passes.quantization.test_to_float import clamp, conv, rescale
from tests.tosa.graphs import NAN, RESCALING, Sketch, const, shape

BYTES = np.arange(-128, 128, dtype=np.int8)


def rewritten(path):
    """The pass's result and the plain integer form, as ONNX files, and the operators of the first."""
    hub = load(open_model(path), None, Options())[1]
    run_passes(hub, [Pass.of(fold_constants), Pass.of(choose_layouts)])
    plain = _as_onnx(hub)
    run_passes(hub, [Pass.of(in_exact_floats)])
    return _as_onnx(hub), plain, Counter(kinds(hub))


def in_onnxruntime(model, inputs, optimize):
    session = onnxruntime._open(model, "", optimize)
    return session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=True)})


def in_openvino(model, inputs):
    sys.modules["openvino_telemetry"] = None  # or importing OpenVINO reports to its makers
    import openvino

    core = openvino.Core()
    compiled = core.compile_model(core.read_model(model), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return list(compiled(inputs).values())


def ties(random):
    s = Sketch()
    x = s.input("int16", 1400, 3)
    for rounding in ("SINGLE_ROUND", "DOUBLE_ROUND") * 4:
        ratios = random.integers(1, 8, random.choice([1, 3])) / 2.0 ** random.integers(0, 6)
        zero_point = random.integers(-128, 128)
        rescale(s, x, ratios, zeros=(0, zero_point), rounding=rounding)
        rescale(s, x, ratios * 64, "int16", rounding=rounding)
    return s.graph(), [np.int16([-32768, 32767, *range(-699, 699)]).repeat(3).reshape(-1, 3)]


def every_stair(random):
    s = Sketch()
    x, results = s.input("int32", 2**16, 4), []
    for rounding in ("SINGLE_ROUND", "DOUBLE_ROUND"):
        for zero_point in (-128, 5):
            results.append(rescale(s, x, random.uniform(4e-3, 2e-2, 4), zeros=(0, zero_point), rounding=rounding))
        results.append(clamp(s, rescale(s, x, random.uniform(4e-3, 2e-2, 4), rounding=rounding), 0, 90))
    return s.graph(*results), [np.arange(-(2**15), 2**15, dtype=np.int32).repeat(4).reshape(-1, 4)]


def wide_products(random):
    s = Sketch()
    x, y = s.input("int32", 4000, 2), s.input("int32", 4000, 2)
    for to, bits in (("int8", 23), ("int16", 15), ("int32", 1)):
        for rounding in ("SINGLE_ROUND", "DOUBLE_ROUND"):
            rescale(s, x, random.uniform(0.5, 1, 2) * 0.5**bits, to, rounding=rounding)
    for bits in (31, 40, 62):
        s.op("MUL", x, y, const([bits], "int8"))
    return s.graph(), [spread(random, "int32", 4000, 2, within=(-(2**30), 2**30 - 1)) for _ in "xy"]


def sums_of_all_bytes(random):
    s, results = Sketch(), []
    x, y = s.input("int8", 256, 256), s.input("int8", 256, 256)
    for kind, ratio, total in (("ADD", 0.3123, 1.37e-6), ("SUB", 0.4567, 2.91e-6), ("ADD", 0.5, 2.0**-20)):
        terms = (
            rescale(s, x, 2**19, "int32", (-3, 0)),
            rescale(s, rescale(s, y, 2**20, "int32", (11, 0)), ratio, "int32"),
        )
        results.append(rescale(s, s.op(kind, *terms), total, zeros=(0, -20)))
    product = s.op("MUL", rescale(s, x, 1, "int32", (9, 0)), rescale(s, y, 1, "int32", (-128, 0)), const([0], "int8"))
    results += [rescale(s, product, 0.00391), s.op("INTDIV", product, const([[7]], "int32"))]
    return s.graph(*results), list(map(np.ascontiguousarray, np.meshgrid(BYTES, BYTES)))


def layers(random):
    s = Sketch()
    x = s.input("int8", 1, 12, 12, 8)
    y = rescale(
        s, conv(s, random, x, -3, bias=[2**30, *range(7)], weight_zero=4), [1e-8, *random.uniform(2e-4, 1e-3, 7)]
    )
    zero, sums = const([0], "int8"), {"acc_type": DType.INT32}
    window = {"pad": (1, 1, 1, 1), "stride": (1, 1), "dilation": (1, 1), "local_bound": False} | sums
    kernel, bias = const(random.integers(-127, 128, (3, 3, 8, 1)), "int8"), const(range(8), "int32")
    each = s.op("DEPTHWISE_CONV2D", x, kernel, bias, const([7], "int8"), zero, to="int32", **window)
    pooling = {"kernel": (2, 2), "stride": (1, 1), "pad": (1, 0, 0, 1)}
    moved = rescale(s, x, 1, zeros=(3, -9))
    results = [
        y,
        rescale(s, each, random.uniform(1e-3, 4e-3, 8)),
        s.op("AVG_POOL2D", x, const([3], "int8"), const([-20], "int8"), **pooling, **sums),
        s.op("AVG_POOL2D", x, zero, zero, kernel=(12, 12), stride=(1, 1), pad=(0,) * 4, **sums),
        s.op("MAX_POOL2D", moved, **pooling, **NAN),
        s.op("TABLE", moved, const(random.permutation(BYTES), "int8")),
        s.op("CONCAT", s.op("PAD", moved, shape(0, 0, 1, 0, 0, 0, 0, 0), const([-5], "int8")), x, axis=1),
        s.op("RESIZE", moved, shape(4, 2, 4, 2), shape(-1, -1), shape(1, 1), to="int32", mode="BILINEAR"),
        s.op("RESIZE", moved, shape(4, 2, 4, 2), shape(-1, -1), shape(1, 1), mode="NEAREST"),
        rescale(s, x, 1, zeros=(-128, 0), input_unsigned=True),
        s.op("CAST", rescale(s, x, 37, "int32"), to="int8"),
    ]
    return s.graph(*results), [spread(random, "int8", 1, 12, 12, 8)]


def words(random):
    """Their sums pass 2^24, and those of the MATMUL may pass 2^36."""
    s, zero = Sketch(), const([0], "int16")
    x, rows = s.input("int16", 1, 66, 3, 128), s.input("int16", 1, 30, 512)
    window = {"pad": (1,) * 4, "stride": (1, 1), "dilation": (1, 1), "local_bound": False, "acc_type": DType.INT48}
    kernel, bias = const(random.integers(-127, 128, (4, 3, 3, 128)), "int8"), const([5, -(2**20), 0, 9], "int48")
    sums = [
        (s.op("CONV2D", x, kernel, bias, zero, const([0], "int8"), to="int48", **window), 27),
        (s.op("MATMUL", rows, const(spread(random, "int16", 1, 512, 30), "int16"), zero, zero, to="int48"), 35),
        (s.op("RESIZE", x, shape(2, 1, 64, 31), shape(0, 0), shape(0, -4), to="int48", mode="BILINEAR"), 22),
    ]
    flags = RESCALING | {"scale32": False}
    results = [
        s.op(
            "RESCALE",
            total,
            const([23457], "int16"),
            const([bits], "int8"),
            const([0], "int48"),
            zero,
            to="int16",
            **flags,
        )
        for total, bits in sums
    ]
    results.append(s.op("TABLE", rows, const(random.integers(-9000, 9000, 513), "int16"), to="int32"))
    return s.graph(*results), [spread(random, "int16", *each.shape) for each in (x, rows)]


GRAPHS = [ties, every_stair, wide_products, sums_of_all_bytes, layers, words]


@pytest.mark.parametrize("build", GRAPHS)
def test_every_bit_is_the_reference_models(tmp_path, build):
    graph, inputs = build(np.random.default_rng(0))
    model, _, found = rewritten(saved(graph, tmp_path))
    assert not {"Rescale", "MulShift", "IntConv", "IntMatMul", "IntAveragePool", "Table"} & set(found)
    expected = reference(graph, inputs, tmp_path)
    for optimize in (False, True):
        for index, (y, wanted) in enumerate(zip(in_onnxruntime(model, inputs, optimize), expected, strict=True)):
            np.testing.assert_array_equal(y, wanted, f"output {index}", strict=True)


@pytest.mark.peers
@pytest.mark.parametrize("build", GRAPHS)
def test_openvino_is_off_by_a_rounding_at_most(tmp_path, build):
    graph, inputs = build(np.random.default_rng(0))
    model, plain, _ = rewritten(saved(graph, tmp_path))
    for index, (y, wanted) in enumerate(
        zip(in_openvino(model, inputs), in_onnxruntime(plain, inputs, False), strict=True)
    ):
        np.testing.assert_allclose(y.astype(float), wanted, 2.0**-21, 1, err_msg=f"output {index}")


def test_proved_roundings_need_no_float64(tmp_path):
    found = rewritten(saved(every_stair(np.random.default_rng(0))[0], tmp_path))[2]
    assert (found["QuantizeLinear"], found["Floor"]) == (6, 0)


def test_a_sum_beyond_float32_stays_in_integers(tmp_path):
    s, zero = Sketch(), const([0], "int8")
    window = {"pad": (0,) * 4, "stride": (1, 1), "dilation": (1, 1), "local_bound": False, "acc_type": DType.INT32}
    operands = const(np.full((33, 33, 2, 1), 127), "int8"), const([0, 2], "int32"), const([-128], "int8"), zero
    s.op("DEPTHWISE_CONV2D", s.input("int8", 1, 33, 33, 2), *operands, to="int32", **window)
    model = rewritten(saved(s.graph(), tmp_path))[0]
    (y,) = in_onnxruntime(model, [np.full((1, 33, 33, 2), 127, np.int8)], True)
    assert y.ravel().tolist() == [33 * 33 * 127 * 255, 33 * 33 * 127 * 255 + 2]


@pytest.fixture(scope="module")
def softmax(tmp_path_factory):
    """The integer softmax that ends the digits network, with rows of every spread, clear winners and draws."""
    graph = read(open_model(MODELS / "digits_int8.tosa").data)
    block = graph.main
    first = [op.kind for op in block.operators].index("REDUCE_MAX") - 1
    block.operators[:], block.inputs[:] = block.operators[first:], block.operators[first].inputs[:1]
    random, sizes = np.random.default_rng(0), block.inputs[0].shape
    rows = [random.integers(-reach, reach, sizes) for reach in (1, 4, 16, 128) for _ in range(30)]
    rows += [np.zeros(sizes), np.where(np.arange(sizes[-1]) == 3, 127, np.full(sizes, -128))]
    return *rewritten(saved(graph, tmp_path_factory.mktemp("softmax"))), np.int8(rows)


def test_the_integer_softmax_keeps_every_bit(softmax):
    model, plain, found, rows = softmax
    assert not {"CountLeadingZeros", "MulShift", "ShiftLeft", "ShiftRight"} & set(found)
    ours, theirs = (onnxruntime._open(each, "", True) for each in (model, plain))
    for row in rows:
        feed = {ours.get_inputs()[0].name: row}
        np.testing.assert_array_equal(ours.run(None, feed), theirs.run(None, feed))


@pytest.mark.peers
def test_the_integer_softmax_does_not_overflow_in_openvino(softmax):
    model, plain, _, rows = softmax
    for row in rows[[0, 40, 70, 100, -2, -1]]:
        np.testing.assert_allclose(np.float32(in_openvino(model, [row])), in_onnxruntime(plain, [row], False), 0, 1)
