"""Integer TOSA lifted to QDQ groups, in onnxruntime, against Arm's reference model."""

import dataclasses
import math
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import bridge
from bridge.files import open_model
from bridge.formats import load
from bridge.hub.marks import marked_values
from bridge.hub.quantized import affine_of
from bridge.hub.values import constant, data_of, dtype_of, producer
from bridge.options import Options
from bridge.passes.constants import fold_constants
from bridge.passes.layout.transposes import choose_layouts
from bridge.passes.quantization.qdq_pairs import pair_up
from bridge.passes.quantization.to_qdq import to_qdq
from bridge.passes.quantization.to_qdq.activations import fit_activation
from bridge.passes.runner import Pass, run_passes
from bridge.passes.simplify import reshape_for_transpose
from bridge.tosa.graph import DType
from bridge.tosa.reading import read
from tests.frontends.tosa.both import reference, saved, spread
from tests.harness import MODELS
from tests.networks import Network
from tests.passes.harness import _as_onnx, _run, model_of
from tests.tosa.graphs import NAN, RESCALING, Sketch, const, shape

EVERY_INT8 = np.arange(-128, 128)
CONVERSIONS = {"DequantizeLinear", "QuantizeLinear", "Reshape", "Transpose"}


class Net(Sketch):
    def __init__(self, seed=0):
        super().__init__()
        self.random = np.random.default_rng(seed)

    def rescale(self, x, ratios, to="int8", zeros=(0, 0), rounding="SINGLE_ROUND", **flags):
        mantissas, exponents = np.frexp(np.atleast_1d(ratios))
        bits, held = (15, "int16") if x.dtype.value == "int48" else (31, "int32")
        scale = const(np.floor(mantissas * 2**bits), held), const(bits - exponents, "int8")
        given = {"rounding_mode": rounding, "per_channel": mantissas.size > 1, "scale32": bits == 31}
        zero_points = const([zeros[0]], x.dtype.value), const([zeros[1]], to)
        return self.op("RESCALE", x, *scale, *zero_points, to=to, **RESCALING | given | flags)

    def widen(self, x, zero_point=0, ratio=1):
        return self.rescale(x, ratio, "int32", (zero_point, 0))

    def conv(self, x, zero_point=0, kernel=3, channels=8, weight_zero=0, kind="CONV2D", **window):
        total = "int32" if x.dtype.value == "int8" else "int48"
        sizes = (channels, kernel, kernel, x.shape[3])
        if kind == "DEPTHWISE_CONV2D":
            sizes = (kernel, kernel, x.shape[3], channels // x.shape[3])
        weights = const(self.random.integers(-127, 128, sizes), "int8")
        bias = const(self.random.integers(-9000, 9000, channels), total)
        window = window or {"pad": (kernel // 2,) * 4, "stride": (1, 1), "dilation": (1, 1)}
        zero_points = const([zero_point], x.dtype.value), const([weight_zero], "int8")
        return self.op(kind, x, weights, bias, *zero_points, to=total, local_bound=False, acc_type=bias.dtype, **window)

    def layer(self, x, zeros=(0, 0), **settings):
        return self.rescale(self.conv(x, zeros[0], **settings), self.random.uniform(5e-4, 2e-3, 8), zeros=(0, zeros[1]))

    def mul(self, x, y):
        return self.op("MUL", x, y, const([0], "int8"), to="fp32" if x.dtype.is_float else "int32")

    def table(self, x, curve, scales, zeros):
        return self.op("TABLE", x, const(entries(curve, scales, zeros), "int8"))

    def clamp(self, x, low, high):
        held = x.dtype.numpy.type
        return self.op("CLAMP", x, min_val=held(low), max_val=held(high), **NAN)


def entries(curve, scales, zeros):
    with np.errstate(all="ignore"):
        return np.clip(np.rint(curve((EVERY_INT8 - zeros[0]) * scales[0]) / scales[1]) + zeros[1], -128, 127)


def lifted(path, *more):
    hub = load(open_model(path), None, Options())[1]
    passes = (fold_constants, choose_layouts, to_qdq, reshape_for_transpose, *more)
    run_passes(hub, [Pass.of(each) for each in passes])
    return hub


def computing(hub):
    return Counter(node.op_type for node in hub.graph if node.op_type not in CONVERSIONS)


def gaps(hub, graph, inputs, folder):
    encoded = [port.encode(x, dtype_of(v)) for port, x, v in zip(hub.inputs, inputs, hub.graph.inputs, strict=True)]
    pairs = zip(hub.outputs, _run(_as_onnx(hub), encoded), reference(graph, inputs, folder), strict=True)
    return [np.abs(port.decode(actual).astype(np.float64) - expected) for port, actual, expected in pairs]


def within_bound(net, y, folder, *operators, steps=1, inputs=None):
    """For a graph with one rounding: it has these float operators, and keeps the bound that it declares."""
    graph = net.graph(y)
    hub = lifted(saved(graph, folder))
    assert computing(hub) == Counter(operators)
    bounds = [mark.bound for _, mark in marked_values(hub.graph) if mark.bound.is_approximate]
    assert [bound.steps for bound in bounds] == [steps] * bool(steps)
    inputs = inputs or [spread(net.random, x.dtype.value, *x.shape) for x in graph.main.inputs]
    (gap,) = gaps(hub, graph, inputs, folder)
    assert gap.max() <= steps
    assert np.mean(gap > 0) <= (bounds[0].share if bounds else 0)
    return hub


def stays_exact(net, y, folder, reason, inputs=None):
    graph = net.graph(y)
    hub = lifted(saved(graph, folder))
    assert [note for note in hub.notes if reason in note and repr(y.name) in note], hub.notes
    inputs = inputs or [spread(net.random, x.dtype.value, *x.shape) for x in graph.main.inputs]
    assert not gaps(hub, graph, inputs, folder)[0].any()


def fused(hub, folder):
    """The operators that onnxruntime runs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "fused.onnx")
    options.add_session_config_entry("session.qdqisint8allowed", "1")  # the default on Arm
    onnxruntime.InferenceSession(_as_onnx(hub), options)
    return Counter(node.op_type for node in onnx.load(folder / "fused.onnx").graph.node)


@pytest.mark.parametrize("rounding", ["SINGLE_ROUND", "DOUBLE_ROUND"])
@pytest.mark.parametrize("ratio", [0.5, 0.25, 0.3, 1 / 6, 0.013, 1.7])
def test_a_change_of_scale_keeps_its_bound_on_every_value(tmp_path, ratio, rounding):
    net = Net()
    y = net.rescale(net.input("int8", 256), ratio, zeros=(-7, 20), rounding=rounding)
    within_bound(net, y, tmp_path, inputs=[EVERY_INT8.astype(np.int8)])


def test_a_whole_factor_is_exact(tmp_path):
    net = Net()
    within_bound(net, net.rescale(net.input("int8", 256), 3, zeros=(-7, 20)), tmp_path, steps=0)


@pytest.mark.parametrize(
    ("kind", "window"),
    [
        ("CONV2D", {}),
        ("CONV2D", {"pad": (1, 0, 1, 0), "stride": (2, 2), "dilation": (2, 2)}),
        ("DEPTHWISE_CONV2D", {}),
        ("TRANSPOSE_CONV2D", {"out_pad": (-1, 0, 0, 1), "stride": (2, 2)}),
    ],
)
@pytest.mark.parametrize("per_channel", [False, True])
def test_convolutions(tmp_path, kind, window, per_channel):
    net = Net()
    sums = net.conv(net.input("int8", 1, 8, 8, 4), -5, kind=kind, weight_zero=0 if per_channel else 9, **window)
    y = net.rescale(sums, np.geomspace(1e-4, 0.03, 8) if per_channel else 4e-3, zeros=(0, 11), rounding="DOUBLE_ROUND")
    hub = within_bound(net, y, tmp_path, "ConvTranspose" if "out_pad" in window else "Conv")
    assert all(mark.bound.share < 0.2 for _, mark in marked_values(hub.graph) if mark.bound.is_approximate)


@pytest.mark.parametrize("zero_point", [-128, -20])
def test_a_double_rounding_before_a_relu_goes_into_the_bias(tmp_path, zero_point):
    """With this multiplier it adds nearly 1 to each sum. Without that, one positive result in 32 would differ."""
    net = Net()
    sums = net.conv(net.input("int8", 1, 32, 32, 1), kernel=1)
    y = net.rescale(sums, 2**-5 * 1.0123, zeros=(0, zero_point), rounding="DOUBLE_ROUND")
    graph = net.graph(net.clamp(y, zero_point, 127))
    image = net.random.integers(-128, 128, (1, 32, 32, 1)).astype(np.int8)
    (gap,) = gaps(lifted(saved(graph, tmp_path)), graph, [image], tmp_path)
    assert gap.max() <= 1
    assert np.mean(gap) < 1e-3


def test_a_channel_with_a_multiplier_of_zero(tmp_path):
    net = Net()
    y = net.rescale(net.conv(net.input("int8", 1, 6, 6, 2)), [0, *[2e-3] * 7], zeros=(0, 3))
    within_bound(net, y, tmp_path, "Conv")


@pytest.mark.parametrize(("dtype", "reshapes_first"), [("int8", False), ("int8", True), ("int16", False)])
def test_a_convolution_of_one_pixel_is_a_dense_layer(tmp_path, dtype, reshapes_first):
    net = Net()
    sums = net.conv(net.op("RESHAPE", net.input(dtype, 16, 24), shape(16, 1, 1, 24)), kernel=1)
    ratios = net.random.uniform(1e-3, 4e-3, 8)
    if reshapes_first:
        y = net.rescale(net.op("RESHAPE", sums, shape(16, 8)), ratios, dtype)
    else:
        y = net.op("RESHAPE", net.rescale(sums, ratios, dtype), shape(16, 8))
    hub = within_bound(net, y, tmp_path, "Gemm")
    assert not {"Reshape", "Transpose"} & {node.op_type for node in hub.graph}


def test_multipliers_that_do_not_lie_along_the_channels(tmp_path):
    net = Net()
    sums = net.op("RESHAPE", net.conv(net.input("int8", 1, 4, 4, 2)), shape(32, 4))
    within_bound(net, net.rescale(sums, [1e-3, 2e-3, 3e-3, 5e-3]), tmp_path, "Conv", "Mul")


@pytest.mark.parametrize(("kind", "operator"), [("ADD", "Add"), ("SUB", "Sub"), ("MAXIMUM", "Max")])
@pytest.mark.parametrize("ratio", [1.0, 0.7351])
def test_sums_between_rescales(tmp_path, kind, operator, ratio):
    net = Net()
    x, y = net.widen(net.input("int8", 64, 8), -128, 2**19), net.widen(net.input("int8", 1, 8), 4, 2**19)
    total = net.op(kind, x, net.rescale(y, ratio, "int32"), **(NAN if kind == "MAXIMUM" else {}))
    within_bound(net, net.rescale(total, 2.0**-20, zeros=(0, -17)), tmp_path, operator)


@pytest.mark.parametrize(("numbers", "is_quantized"), [([0, -3, 40, 200], True), ([0.3, -3.14, 40.77, 200], False)])
def test_a_constant_addend_is_quantized_if_it_was(tmp_path, numbers, is_quantized):
    net = Net()
    addend = const([np.rint(np.multiply(numbers, 301234.5))], "int32")
    total = net.op("ADD", net.widen(net.input("int8", 64, 4), 3, 2**19), addend)
    hub = within_bound(net, net.rescale(total, 1.3e-6), tmp_path, "Add")
    assert ("QLinearAdd" in fused(hub, tmp_path)) == is_quantized


@pytest.mark.parametrize(("dtype", "zero", "ratio"), [("int8", -20, 0.011), ("int16", 0, 1.1e-4)])
def test_products(tmp_path, dtype, zero, ratio):
    net = Net()
    x, y = (net.widen(net.input(dtype, 64, size), zero) for size in (8, 1))
    within_bound(net, net.rescale(net.mul(x, y), ratio, dtype, (0, zero)), tmp_path, "Mul")


def test_a_product_with_one_number_goes_into_the_scale(tmp_path):
    net = Net()
    product = net.mul(net.widen(net.input("int8", 256), 9), const([255], "int32"))
    hub = within_bound(net, net.rescale(product, 1 / 255.01, zeros=(0, 9)), tmp_path, steps=0)
    assert not hub.notes


def test_a_constant_that_widens_a_product_stays(tmp_path):
    net = Net()
    product = net.mul(net.widen(net.input("int8", 64, 1), 9), const([[255] * 3], "int32"))
    within_bound(net, net.rescale(product, 1 / 255.01, zeros=(0, 9)), tmp_path, "Mul")


@pytest.mark.parametrize(
    ("dtype", "total", "zeros", "ratio", "steps"),
    [("int8", "int32", (-3, 50), 1.1e-3, 1), ("int16", "int48", (0, 0), 2.5e-4, 7)],
)
def test_matrix_products(tmp_path, dtype, total, zeros, ratio, steps):
    net = Net()
    x, y = net.input(dtype, 2, 9, 197), net.input(dtype, 2, 197, 16)
    product = net.op("MATMUL", x, y, *(const([zero], dtype) for zero in zeros), to=total)
    within_bound(net, net.rescale(product, ratio, dtype), tmp_path, "MatMul", steps=steps)


def test_a_mean_of_an_image_is_a_pool(tmp_path):
    net = Net()
    total = net.op("REDUCE_SUM", net.op("REDUCE_SUM", net.widen(net.input("int8", 8, 16, 4, 4), -9), axis=2), axis=3)
    within_bound(net, net.rescale(total, 1 / 16, zeros=(0, -9)), tmp_path, "GlobalAveragePool")


@pytest.mark.parametrize("pad", [(0, 0, 0, 0), (1, 1, 1, 1)])
def test_a_pool_takes_the_zero_point_of_its_neighbours(tmp_path, pad):
    net = Net()
    x, zero = net.rescale(net.input("int8", 1, 8, 8, 4), 1, zeros=(0, -28)), const([0], "int8")
    window = {"kernel": (2, 2), "stride": (2, 2), "pad": pad, "acc_type": const([0], "int32").dtype}
    hub = within_bound(net, net.op("AVG_POOL2D", x, zero, zero, **window), tmp_path, "AveragePool")
    assert affine_of(producer(next(y for y, mark in marked_values(hub.graph) if mark.bound.steps))).zero == -28


@pytest.mark.parametrize("ratio", [1 / 16, 1 / 23])
def test_a_bilinear_resize(tmp_path, ratio):
    net = Net()
    x = net.rescale(net.input("int8", 1, 6, 6, 4), 1, zeros=(0, -28))
    wide = net.op("RESIZE", x, shape(4, 2, 4, 2), shape(-1, -1), shape(1, 1), to="int32", mode="BILINEAR")
    within_bound(net, net.rescale(wide, ratio), tmp_path, "Resize", *["Add"] * (ratio != 1 / 16))


def test_a_negation_is_exact(tmp_path):
    net = Net()
    x = net.rescale(net.input("int8", 256), 1, zeros=(0, -4))
    within_bound(net, net.op("NEGATE", x, const([-4], "int8"), const([-4], "int8")), tmp_path, "Neg", steps=0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


CURVES = {
    "Sigmoid": (sigmoid, (0.07, 1 / 256), (5, -128)),
    "Tanh": (np.tanh, (0.02, 1 / 128), (-11, 0)),
    "HardSwish": (lambda x: x * np.clip(x + 3, 0, 6) / 6, (0.041, 0.0203), (9, -110)),
    "HardSigmoid": (lambda x: np.clip(x + 3, 0, 6) / 6, (0.031, 1 / 255), (25, -128)),
    "SiLU": (lambda x: x * sigmoid(x), (0.05, 0.0231), (15, -116)),
    "Gelu": (lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)), (0.023, 0.0131), (-10, -115)),
    "Exp": (np.exp, (1.04, 1 / 255), (127, -128)),
    "Reciprocal": (np.reciprocal, (0.05, 1 / 251), (-128, -128)),
    "Sqrt": (np.sqrt, (0.05, 0.0141), (-128, -128)),
    "LeakyRelu": (lambda x: np.maximum(x, 0.13 * x), (0.05, 0.0211), (43, -72)),
}


@pytest.mark.parametrize("name", CURVES)
def test_a_table_becomes_its_activation(tmp_path, name):
    curve, scales, zeros = CURVES[name]
    net = Net()
    y = net.table(net.rescale(net.input("int8", 256), 1, zeros=(zeros[0],) * 2), curve, scales, zeros)
    graph = net.graph(net.rescale(y, 1, zeros=(zeros[1],) * 2))
    hub = lifted(saved(graph, tmp_path))
    assert computing(hub) == {name: 1}
    assert not gaps(hub, graph, [EVERY_INT8.astype(np.int8)], tmp_path)[0].any()


@pytest.mark.parametrize("name", ["Sigmoid", "HardSwish", "SiLU"])
def test_the_scales_and_zero_points_of_a_table_are_found(name):
    curve, scales, zeros = CURVES[name]
    fit = fit_activation(EVERY_INT8.astype(np.int8), entries(curve, scales, zeros).astype(np.int8), None, None)
    assert (fit.activation.name, fit.input_zero, fit.output_zero) == (name, *zeros)
    np.testing.assert_allclose([fit.parameter, 1 / fit.gain], scales, rtol=5e-3)


def test_a_table_with_one_other_entry_stays_a_lookup(tmp_path):
    net, numbers = Net(), entries(*CURVES["Sigmoid"])
    numbers[0] += 3
    y = net.op("TABLE", net.rescale(net.input("int8", 256), 2), const(numbers, "int8"))
    stays_exact(net, y, tmp_path, "no activation", [EVERY_INT8.astype(np.int8)])


def test_a_table_of_16_bits(tmp_path):
    net, places = Net(), np.linspace(-4, 4, 513)
    wide = net.op("TABLE", net.input("int16", 65536), const(np.rint(sigmoid(places) * 4096), "int16"), to="int32")
    inputs = [np.arange(-32768, 32768).astype(np.int16)]
    within_bound(net, net.rescale(wide, 1 / 128, "int16"), tmp_path, "Sigmoid", inputs=inputs)


def test_a_softmax_in_8_bits_keeps_the_saturation_of_its_sum(tmp_path):
    """As ExecuTorch spells it. A Softmax would give a flat row 256 / 32, not 256 / 13."""
    net = Net()
    x = net.input("int8", 8, 32)
    largest = net.widen(net.op("REDUCE_MAX", x, axis=1, **NAN), 0, 2**19)
    gap = net.rescale(net.op("SUB", net.widen(x, 0, 2**19), largest), 2.1e-6, zeros=(0, 127))
    powers = net.widen(net.table(gap, np.exp, (0.026, 1 / 255), (127, -128)), -128)
    total = net.rescale(net.op("REDUCE_SUM", powers, axis=1), 1 / 13, zeros=(0, -128))
    inverse = net.widen(net.table(total, np.reciprocal, (13 / 255, 1 / 255), (-128, -128)), -128)
    graph = net.graph(net.rescale(net.mul(powers, inverse), 1 / 255, zeros=(0, -128)))
    hub = lifted(saved(graph, tmp_path))
    assert computing(hub) == dict.fromkeys(["ReduceMax", "Sub", "Exp", "ReduceSum", "Reciprocal", "Mul"], 1)
    rows = spread(net.random, "int8", 8, 32)
    rows[0] = 0
    assert reference(graph, [rows], tmp_path)[0][0, 0] == 20 - 128
    assert gaps(hub, graph, [rows], tmp_path)[0].max() <= 1


def quantizing(net, x, spelling):
    def number(value, dtype="fp32"):
        return const([value], dtype)

    scaled = net.mul(x, number(4))
    if spelling == "away from zero":
        up = net.op("FLOOR", net.op("ADD", scaled, number(0.5)))
        down = net.op("CEIL", net.op("SUB", scaled, number(0.5)))
        whole = net.op("SELECT", net.op("GREATER_EQUAL", scaled, number(0), to="bool"), up, down, to="fp32")
        return net.op("CAST", net.clamp(net.op("ADD", whole, number(27)), -128, 127), to="int8")
    if spelling == "narrow":
        return net.op("CAST", net.clamp(net.op("ADD", scaled, number(27)), -127, 127), to="int8")
    whole = net.op("CAST", scaled, to="int32")
    if spelling == "rescale":
        return net.rescale(whole, 1, zeros=(0, 27))
    return net.op("CAST", net.op("ADD", whole, number(27, "int32")), to="int8")


FLOATS = [np.linspace(-64, 64, 2049, dtype=np.float32)]  # with ties, and beyond the range


@pytest.mark.parametrize("spelling", ["away from zero", "narrow", "rescale"])
def test_floats_that_are_quantized(tmp_path, spelling):
    net = Net()
    y = quantizing(net, net.input("fp32", 2049), spelling)
    within_bound(net, y, tmp_path, *["Clip"] * (spelling == "narrow"), inputs=FLOATS)


def test_floats_that_bridge_quantized_with_an_exact_division(tmp_path):
    text = "(float[2049] x) => (int8[2049] y) <float s = {0.3}, int8 z = {3}> { y = QuantizeLinear(x, s, z) }"
    onnx.save(model_of(text), tmp_path / "source.onnx")
    path = bridge.convert(tmp_path / "source.onnx", tmp_path / "written.tosa", verify=False).files[0]
    hub = lifted(path)
    assert [node.op_type for node in hub.graph] == ["QuantizeLinear"]
    assert gaps(hub, read(path.read_bytes()), FLOATS, tmp_path)[0].max() <= 1


def test_a_cast_that_wraps_stays(tmp_path):
    net = Net()
    stays_exact(net, quantizing(net, net.input("fp32", 2049), "wrapping"), tmp_path, "CAST wraps", FLOATS)


@pytest.mark.parametrize("dtype", ["fp32", "int32"])
def test_values_that_are_dequantized(tmp_path, dtype):
    net = Net()
    centred = net.op("SUB", net.op("CAST", net.input("int8", 256), to=dtype), const([12], dtype))
    y = net.mul(centred if dtype == "fp32" else net.op("CAST", centred, to="fp32"), const([0.0150672]))
    within_bound(net, y, tmp_path, steps=0)


def test_an_inner_rounding_that_shows_stays(tmp_path):
    net = Net()
    coarse = net.widen(net.input("int8", 256), 0, 0.1)
    stays_exact(net, net.rescale(coarse, 7.3), tmp_path, "too far off")


def test_a_product_that_may_wrap_stays(tmp_path):
    net = Net()
    x = net.widen(net.input("int8", 256), 0, 2**12)
    stays_exact(net, net.rescale(net.mul(x, x), 2.0**-24), tmp_path, "MUL may overflow int32")


def test_a_dynamic_batch(tmp_path):
    net = Net()
    x = net.input("int8", None, 1, 1, 24)
    graph = net.graph(net.layer(net.layer(x, kernel=1), kernel=1))
    hub = lifted(saved(graph, tmp_path))
    assert computing(hub) == {"Conv": 2}
    assert sum(mark.bound.is_approximate for _, mark in marked_values(hub.graph)) == 2
    assert _run(_as_onnx(hub), [np.zeros((5, 1, 1, 24), np.int8)])[0].shape == (5, 1, 1, 8)


@pytest.mark.parametrize("seed", range(20))
def test_random_expressions_keep_their_bounds(tmp_path, seed):
    """Whether it is lifted or left, the result is never further off than its mark says."""
    net = Net(seed)
    random, dtype = net.random, ["int8", "int16"][seed % 2]
    largest = 255 if dtype == "int8" else 32768

    def operand():
        zero = int(random.integers(-128, 128)) * (dtype == "int8")
        return net.widen(net.input(dtype, 32, 16), zero, ratio := random.uniform(1, 30)), largest * ratio

    x, span = operand()
    for kind in random.choice(["ADD", "SUB", "MINIMUM", "MUL", "ABS", "RESCALE", "CONSTANT"], 3):
        other, other_span = operand()
        if kind == "MUL" and span * other_span < 2**31:
            x, span = net.mul(x, other), span * other_span
        elif kind == "RESCALE":
            x, span = net.rescale(x, 0.37, "int32", rounding="DOUBLE_ROUND"), span * 0.37
        elif kind == "CONSTANT":
            x = net.op("SUB", const(random.integers(-999, 999, (1, 16)), "int32"), x)
        elif kind == "ABS":
            x = net.op("ABS", x)
        elif kind != "MUL":
            x, span = net.op(kind, x, other, **(NAN if kind == "MINIMUM" else {})), span + other_span
    graph = net.graph(net.rescale(x, largest / span * random.uniform(0.5, 2), dtype, rounding="DOUBLE_ROUND"))
    hub = lifted(saved(graph, tmp_path))
    (gap,) = gaps(hub, graph, [spread(random, dtype, 32, 16) for _ in graph.main.inputs], tmp_path)
    bound = next(mark.bound for _, mark in marked_values(hub.graph) if mark.name == hub.outputs[0].name)
    assert gap.max() <= bound.steps
    assert np.mean(gap > 0) <= bound.share


def test_wide_inputs_and_results_stay(tmp_path):
    net = Net()
    inputs = [spread(net.random, "int32", 64, within=(-9000, 9000))]
    stays_exact(net, net.rescale(net.input("int32", 64), 0.01), tmp_path, "int32 data", inputs)
    net = Net()
    stays_exact(net, net.widen(net.input("int8", 64), 3, 77.7), tmp_path, "result is needed")


def test_integers_that_nothing_scales_stay(tmp_path):
    net = Net()
    stays_exact(net, net.table(net.input("int8", 256), *CURVES["Tanh"]), tmp_path, "without a RESCALE")


def test_shared_operands_do_not_multiply(tmp_path):
    net = Net()
    x = net.widen(net.input("int8", 64))
    for _ in range(20):
        x = net.op("ADD", x, x)
    stays_exact(net, net.rescale(x, 1.3 * 2.0**-21), tmp_path, "more than 16 operations")


def residual_network(net, x):
    first = net.clamp(net.layer(x, (0, -128)), -128, 127)
    second = net.table(net.layer(first, (-128, 9)), *CURVES["HardSwish"])
    third = net.layer(second, (-110, 4))
    total = net.op("ADD", net.widen(first, -128, 2**19), net.widen(third, 4, 391234.5))
    return net.clamp(net.layer(net.rescale(total, 1.4e-6, zeros=(0, -17)), (-17, -30)), -30, 90)


def test_each_tensor_is_read_as_it_was_written(tmp_path):
    net = Net()
    hub = lifted(saved(net.graph(residual_network(net, net.input("int8", 1, 8, 8, 3))), tmp_path), pair_up)
    writers = {node: producer(node.inputs[0], "QuantizeLinear") for node in hub.graph}
    pairs = [(affine_of(a), affine_of(b)) for a, b in writers.items() if b and a.op_type == "DequantizeLinear"]
    assert len(pairs) == 7
    assert all(a.equals(b) for a, b in pairs)
    operators = fused(hub, tmp_path)
    assert (operators["QLinearConv"], operators["QLinearAdd"], operators["Conv"]) == (4, 1, 0)


def test_a_stated_scale_is_kept(tmp_path):
    net = Net()
    hub = load(open_model(saved(net.graph(net.rescale(net.input("int8", 8), 0.3)), tmp_path)), None, Options())[1]
    hub.outputs[0] = dataclasses.replace(hub.outputs[0], quantization=(0.5, 0))
    run_passes(hub, [Pass.of(to_qdq)])
    np.testing.assert_allclose([affine_of(node).scale for node in hub.graph], [0.15, 0.5])


def test_a_uint8_network_is_uint8_again(tmp_path):
    net = Net()
    x = net.rescale(net.input("int8", 1, 8, 8, 3), 1, zeros=(-128, 0), input_unsigned=True)
    y = net.clamp(net.rescale(net.conv(x, weight_zero=-11), 2e-3, zeros=(0, -60)), -60, 100)
    y = net.op("CONCAT", y, const(np.full((1, 8, 8, 1), -3), "int8"), axis=3)
    y = net.rescale(y, 1, zeros=(-60, 68), output_unsigned=True)
    hub = within_bound(net, y, tmp_path, "Cast", "Conv", "Clip", "Concat", "Cast")
    assert [dtype_of(node.outputs[0]) for node in hub.graph if node.op_type == "QuantizeLinear"] == [np.uint8]


def test_the_softmax_of_arms_converter_is_one_softmax(tmp_path):
    path = MODELS / "digits_int8.tosa"
    hub, graph = lifted(path), read(path.read_bytes())
    assert computing(hub)["Softmax"] == 1
    assert not [node.op_type for node in hub.graph if node.domain]
    image = spread(np.random.default_rng(0), "int8", *graph.main.inputs[0].shape)
    assert gaps(hub, graph, [image], tmp_path)[0].max() <= 8


def test_without_rounding_an_input_is_not_scaled_for_a_convolution(tmp_path):
    net = Net()
    source = saved(net.graph(net.layer(net.input("int8", 1, 8, 8, 3))), tmp_path)
    lines = bridge.convert(source, tmp_path / "model.param", quant="float").files[0].read_text().splitlines()
    assert [line.split()[0] for line in lines[2:4]] == ["Input", "Convolution"]


def own_softmax(folder, sizes, axis, scale=1 / 256):
    """An int8 softmax, as bridge writes it in TOSA."""
    n = Network()
    real = n.op("Softmax", n.op("DequantizeLinear", n.input(*sizes, dtype=np.int8), 0.07, np.int8(9)), axis=axis)
    n.op("QuantizeLinear", real, scale, np.int8(-128))
    return bridge.convert(n.save(folder), folder / "softmax.tosa", verify=False).files[0]


@pytest.mark.parametrize(("sizes", "axis"), [((1, 10), 1), ((3, 5, 7), 2), ((2, 6, 3, 4), 1)])
def test_bridges_own_softmax_is_one_softmax(tmp_path, sizes, axis):
    source = own_softmax(tmp_path, sizes, axis)
    assert computing(lifted(source)) == {"Softmax": 1}
    for name, quant in (("model.onnx", "qdq"), ("model.param", "exact")):
        assert bridge.convert(source, tmp_path / name, quant=quant).report.legs[1].outputs[0].worst <= 1


@pytest.mark.parametrize("scale", [1 / 256, 1 / 255])
def test_a_softmax_keeps_the_scale_of_its_result(tmp_path, scale):
    hub = lifted(own_softmax(tmp_path, (1, 10), 1, scale))
    assert affine_of(hub.graph.outputs[0].producer()).scale == np.float32(scale)


@pytest.mark.parametrize("kernel", [2, 8])
@pytest.mark.parametrize(("stated", "own", "top"), [(5, 5, 128), (-128, -128, 128), (0, -128, 0)])
def test_the_ties_of_a_pool_go_as_in_tosa(tmp_path, kernel, stated, own, top):
    net = Net()
    x, zero_point = net.input("int8", 1, 8, 8, 512), const([stated], "int8")
    window = {"kernel": (kernel, kernel), "stride": (kernel, kernel), "pad": (0,) * 4, "acc_type": DType.INT32}
    y = net.op("AVG_POOL2D", x, zero_point, zero_point, **window)
    graph = net.graph(net.rescale(y, 1, "int16", (own, 0)))
    file = bridge.convert(saved(graph, tmp_path), tmp_path / "model.onnx", quant="qdq", verify=False).files[0]
    assert any("AveragePool" in node.op_type for node in onnx.load(file).graph.node)
    image = net.random.integers(-128, top, x.shape, np.int8)
    (actual,) = onnxruntime.InferenceSession(file).run(None, {x.name: image})
    np.testing.assert_array_equal(actual, reference(graph, [image], tmp_path)[0])


def test_a_gather_from_another_table_is_no_softmax(tmp_path):
    graph = read(own_softmax(tmp_path, (2, 10), 1).read_bytes())
    table = next(op for op in graph.main.operators if op.kind == "GATHER").inputs[0]
    table.data = table.data // np.where(np.arange(256) == 3, 2, 1).astype(np.int32).reshape(1, -1, 1)
    assert "Softmax" not in computing(lifted(saved(graph, tmp_path)))


@pytest.fixture
def convert_lifted(tmp_path, monkeypatch):
    """Converts and verifies the residual network, or `graph`, with `fault` applied to the lifted hub."""

    def convert(fault, graph=None):
        def lift_and_spoil(hub, rounds):
            to_qdq(hub, rounds=rounds)
            fault(hub)

        monkeypatch.setattr("bridge.pipelines.to_qdq", lift_and_spoil)
        net = Net()
        source = saved(graph or net.graph(residual_network(net, net.input("int8", 1, 8, 8, 3))), tmp_path)
        return bridge.convert(source, tmp_path / "model.onnx", quant="qdq")

    return convert


def test_verification_passes_a_lifted_state(convert_lifted):
    net = Net()
    total = net.op("ADD", net.widen(net.input("int8", 256)), net.widen(net.read("mean", "int8", 256)))
    net.write("mean", mean := net.rescale(total, 0.5))
    graph = net.graph(net.rescale(mean, 0.77))
    graph.variables["mean"] = const(np.zeros(256), "int8", "mean")
    assert convert_lifted(lambda hub: None, graph).report.complete


def test_verification_passes_the_lifted_network(convert_lifted):
    conversion = convert_lifted(lambda hub: None)
    assert conversion.report.complete
    assert len(conversion.report.legs[1].layers) == 6


@pytest.mark.parametrize("layer", [0, 2, 4])
@pytest.mark.parametrize(
    ("position", "spoil"), [(1, lambda scale: scale * np.float32(1.03)), (2, lambda zero: zero + 1)]
)
def test_verification_catches_a_wrong_scale_or_zero_point(convert_lifted, layer, position, spoil):
    def fault(hub):
        node = [node for node in hub.graph if node.op_type == "QuantizeLinear"][layer]
        node.replace_input_with(position, constant(spoil(data_of(node.inputs[position]))))

    with pytest.raises(bridge.VerificationError):
        convert_lifted(fault)
