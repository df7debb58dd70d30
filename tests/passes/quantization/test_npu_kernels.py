"""The integer kernels that only TOSA gets, in Arm's reference model against onnxruntime, on hard inputs."""

import numpy as np
import onnxruntime
import pytest

import bridge
from tests.harness import check, operators
from tests.networks import Network
from tests.tosa import arm


def real(n, *shape, scale, zero=0, dtype=np.int8):
    return n.op("DequantizeLinear", n.input(*shape, dtype=dtype), scale, dtype(zero))


def stored(n, x, scale, zero=0, dtype=np.int8):
    return n.op("QuantizeLinear", x, scale, dtype(zero))


def hard_rows(length, dtype=np.int8):
    """Constant rows, rows with one outlier or a tie for a mean, the ends of the range, and rows of every spread."""
    low, high, random = np.iinfo(dtype).min, np.iinfo(dtype).max, np.random.default_rng(0)
    first, odd = np.arange(length) == 0, np.arange(length) % 2
    rows = [np.full(length, value) for value in (0, low, high)]
    rows += [high - first, low + first, odd, 100 + odd, np.where(odd, low, high)]
    rows += [np.where(first, high, value) for value in (low, 0, high - 130, high - 100)] + [np.where(first, low, high)]
    rows += [random.integers(-spread, spread, length) for spread in (2, 9, 40, high)]
    return np.clip(rows, low, high).astype(dtype)


def run(n, tmp_path, *inputs, npu=None):
    """The conversion of a network that must need no floats, and its result."""
    conversion = bridge.convert(n.save(tmp_path), tmp_path / "out.tosa", npu=npu, verify=False)
    assert "PRO-FP" not in conversion.summary, conversion.notes
    signed = [x.view(f"i{x.itemsize}") for x in inputs]
    (result,) = arm.run_file(conversion.files[0].read_bytes(), signed, tmp_path)
    return conversion, result.astype(conversion.outputs[0].dtype).astype(np.int64)


def assert_near_onnxruntime(n, tmp_path, *inputs, steps=1, npu=None):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(n.model().SerializeToString(), options)
    (expected,) = session.run(None, {f"x{index}": x for index, x in enumerate(inputs)})
    conversion, actual = run(n, tmp_path, *inputs, npu=npu)
    assert len(np.unique(expected)) > 3
    (port,) = conversion.outputs
    stated = port.bound.steps if port.dtype.kind == "i" else steps  # an unsigned result has it on its signed form
    assert np.abs(actual - expected).max() <= stated <= steps
    return conversion


@pytest.mark.parametrize(
    ("length", "scale", "epsilon", "to"),
    [
        (2, 0.05, 1e-5, np.int8),
        (7, 1.0, 1e-12, np.int16),
        (32, 0.03, 1e-5, np.int8),
        (33, 1e-4, 1e-3, np.int16),
        (768, 0.1, 1e-6, np.int16),
        (32768, 0.5, 1e-5, np.int8),
    ],
)
def test_layer_norm_is_the_rounded_true_result(length, scale, epsilon, to, tmp_path):
    """The oracle is float64: on a nearly constant row, float32 loses more than these integers."""
    n, x = Network(), hard_rows(length)
    gamma, beta, step = n.weights(length, low=-2, high=2), n.weights(length), 4 / np.iinfo(to).max
    y = n.op("LayerNormalization", real(n, *x.shape, scale=scale, zero=9), gamma, beta, epsilon=epsilon)
    stored(n, y, step, -5, to)
    centred = (x - x.mean(axis=1, keepdims=True)) * np.float32(scale)
    expected = (centred / np.sqrt(np.mean(centred**2, axis=1, keepdims=True) + epsilon) * gamma + beta) / np.float32(
        step
    )
    expected = np.clip(expected - 5, np.iinfo(to).min, np.iinfo(to).max)
    assert np.abs(run(n, tmp_path, x)[1] - expected).max() < 0.53


@pytest.mark.parametrize("kind", ["InstanceNormalization", "LayerNormalization"])
def test_a_norm_over_several_axes(kind, tmp_path):
    n, shape = Network(), (3,) if kind == "InstanceNormalization" else (3, 4, 5)
    gamma = n.op("DequantizeLinear", n.integers(*shape), 0.01)
    axis = {} if kind == "InstanceNormalization" else {"axis": 1}
    stored(n, n.op(kind, real(n, 2, 3, 4, 5, scale=0.1), gamma, n.weights(*shape), **axis), 0.02)
    assert_near_onnxruntime(n, tmp_path, n.integers(2, 3, 4, 5))


@pytest.mark.parametrize(
    ("length", "step", "to"),
    [
        (2, 1 / 256, np.int8),
        (40, 1 / 255, np.int8),
        (40, 2**-16, np.int16),
        (5000, 1 / 256, np.int8),
        (60000, 1e-4, np.int8),
    ],
)
@pytest.mark.parametrize("npu", [None, "ethos-u55"])
def test_softmax_of_any_length(length, step, to, npu, tmp_path):
    n, x = Network(), hard_rows(length)
    stored(n, n.op("Softmax", real(n, *x.shape, scale=0.11)), step, np.iinfo(to).min, to)
    assert_near_onnxruntime(n, tmp_path, x, npu=npu)


@pytest.mark.parametrize("source", [np.int8, np.uint8, np.int16, np.uint16])
@pytest.mark.parametrize("to", [np.int8, np.int16])
def test_a_chain_of_functions_across_reshapes_is_a_table(source, to, tmp_path):
    limits = np.iinfo(source)
    n, values = Network(), np.arange(limits.min, limits.max + 1).astype(source).reshape(16, -1)
    x = real(n, *values.shape, scale=8 / values.size, zero=limits.max - values.size // 2 + 3, dtype=source)
    x = n.op("Transpose", x)
    gated = n.op("Reshape", n.op("Mul", x, n.op("Sigmoid", n.op("Mul", x, 1.702))), [4, -1])
    stored(n, n.op("Flatten", n.op("Tanh", n.op("Div", gated, 2.0)), axis=0), 1 / np.iinfo(to).max, -7, to)
    conversion = assert_near_onnxruntime(n, tmp_path, values)
    assert operators(conversion)["TABLE"] == (2 if (values.itemsize, to) == (1, np.int16) else 1)


def test_a_quantized_operator_behind_moves_is_found(tmp_path):
    n = Network()
    x = n.op("Reshape", real(n, 2, 36, scale=0.02, zero=4), [1, 2, 6, 6])
    y = n.op("Relu", n.op("Conv", x, n.op("DequantizeLinear", n.integers(3, 2, 3, 3), 0.01)))
    stored(n, n.op("Flatten", n.op("MaxPool", y, kernel_shape=[2, 2])), 0.05, -128)
    assert_near_onnxruntime(n, tmp_path, n.integers(2, 36))
    check(n.save(tmp_path), "tosa")


@pytest.mark.parametrize(("pad", "counts_padding"), [(0, 0), (1, 0), (1, 1)])
def test_an_average_that_changes_the_scale(pad, counts_padding, tmp_path):
    n, x = Network(), hard_rows(25).reshape(1, -1, 5, 5)
    window = {"kernel_shape": [3, 3], "pads": [pad] * 4, "count_include_pad": counts_padding}
    stored(n, n.op("AveragePool", real(n, *x.shape, scale=0.1, zero=-20), **window), 0.07, 11)
    assert_near_onnxruntime(n, tmp_path, x)


@pytest.mark.parametrize("dtype", [np.int16, np.uint16])
@pytest.mark.parametrize(
    ("kind", "weights", "window"),
    [
        ("Conv", (3, 2, 3, 3), {"pads": [1, 2, 0, 1], "strides": [2, 1]}),
        ("Conv", (4, 1, 3, 3), {"pads": [1] * 4, "group": 2}),
        ("ConvTranspose", (2, 3, 3, 2), {"pads": [1, 0, 0, 1], "strides": [2, 3]}),
        ("MatMul", (4, 5), {}),
    ],
)
def test_16x8_with_zero_points(kind, weights, window, dtype, tmp_path):
    n, x, middle = Network(), hard_rows(32, np.int16).reshape(-1, 2, 4, 4), np.iinfo(dtype).max - 32767
    x = (x.astype(np.int32) + middle).astype(dtype)
    image = real(n, *x.shape, scale=1e-4, zero=middle + 9000, dtype=dtype)
    y = n.op(kind, image, n.op("DequantizeLinear", n.integers(*weights), 0.01), **window)
    stored(n, y, 5e-4, middle - 20000, dtype)
    assert_near_onnxruntime(n, tmp_path, x, steps=2)
    check(n.save(tmp_path), "tosa")


@pytest.mark.parametrize(("kind", "step"), [("Add", 4e-4), ("Mul", 7e-4), ("MatMul", 0.012)])
def test_two_computed_int16_tensors_with_zero_points(kind, step, tmp_path):
    n, x = Network(), hard_rows(17, np.int16)
    operands = (real(n, *x.shape, scale=1e-4, zero=zero, dtype=np.int16) for zero in (-32768, 31000))
    stored(n, n.op(kind, *operands), step, 30000, np.int16)
    assert_near_onnxruntime(n, tmp_path, x, np.ascontiguousarray(x.T))


def test_a_note_names_what_stays_float(tmp_path):
    n = Network()
    x = n.qdq(n.input(4, 8), 0.05)
    n.qdq(n.op("Floor", x), 0.05)  # a table could round a tie in another way
    n.qdq(n.op("Gelu", x), 0.05)
    n.qdq(n.op("Mul", x, n.weights(8)), 0.05)
    notes = [note for note in check(n.save(tmp_path), "tosa").notes if "stay float" in note]
    assert [note.split(": ")[1] for note in notes] == ["Floor at 'Floor_2'; Mul at 'Mul_8'"]
