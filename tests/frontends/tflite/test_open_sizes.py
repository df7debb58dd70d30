"""Operators whose sizes or paddings follow from those of the input."""

import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema

import bridge
from tests.frontends.tflite.building import SAME, VALID, Graph, activation, options
from tests.harness import check, operators


def shape_of(g, x):
    return g.op("SHAPE", [x], options("Shape", outType=schema.TensorType.INT32), dtype="int32")


def image_size(g, x, count=2):
    return g.op("SLICE", [shape_of(g, x), [1], [count]])


def resized(dtype, factor=3, divisor=2, **mode):
    g = Graph()
    x = g.input([None, None, None, 2], dtype)
    size = g.op("MUL", [image_size(g, x), factor], activation("Mul"))
    g.op("RESIZE_BILINEAR", [x, g.op("FLOOR_DIV", [size, divisor])], options("ResizeBilinear", **mode))
    return g


@pytest.mark.parametrize("mode", [{}, {"alignCorners": True}, {"halfPixelCenters": True}])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_quantized_resize_follows_the_kernel_also_where_it_drifts(tmp_path, dtype, mode):
    g = resized(dtype, **mode)
    inputs = [[g.rng.integers(0, 256, (2, *size, 2)).astype(dtype)] for size in [(1, 1), (5, 8), (3, 401), (400, 2)]]
    conversion = check(g.save(tmp_path), "onnx", inputs=inputs)
    assert max(output.worst for leg in conversion.report.legs for output in leg.outputs) <= 1


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_a_resize_by_a_power_of_two_stays_one_operator(tmp_path, dtype):
    source = resized(dtype, 4, 1, halfPixelCenters=True).save(tmp_path)
    assert operators(check(source, "onnx"))["Resize"] == 1


def test_a_resize_in_16_bits_needs_its_sizes(tmp_path):
    source = resized("int16").save(tmp_path)
    with pytest.raises(bridge.UnsupportedError, match="in int16 it needs static sizes"):
        bridge.convert(source, tmp_path, to="onnx")
    check(source, "onnx", input_shapes=[(1, 4, 6, 2)])


@pytest.mark.parametrize("padding", [SAME, VALID])
@pytest.mark.parametrize("quant", ["qdq", "exact"])
def test_a_quantized_transposed_convolution_restores_any_size(tmp_path, padding, quant):
    g = Graph()
    x = g.input([1, None, None, 3], "int8")
    y = g.op(
        "MAX_POOL_2D", [x], activation("Pool2D", padding=padding, strideW=2, strideH=2, filterWidth=3, filterHeight=3)
    )
    w, table = (
        g.weights([3, 3, 3, 3], "int8", axis=0),
        activation("TransposeConv", "RELU", padding=padding, strideW=2, strideH=2),
    )
    g.rescaled("TRANSPOSE_CONV", [shape_of(g, x), w, y, g.bias(y, w, 3)], table, dtype="int8", reach=8)
    assert check(g.save(tmp_path), "onnx", quant=quant, exact=quant == "exact").outputs[0].shape == (1, None, None, 3)


def dilated(shape, block, dtype="float32", padding=VALID):
    """A convolution with three taps along each axis, as Keras writes it."""
    g, count = Graph(), len(block)
    x = g.input(shape, dtype)

    def pairs(first, second):
        return g.op("PACK", [g.constant(first), second], options("Pack", valuesCount=2, axis=1))

    spare = g.op("FLOOR_MOD", [g.op("NEG", [image_size(g, x, count)]), block])
    y = g.op("SPACE_TO_BATCH_ND", [x, block, pairs(block, g.op("ADD", [spare, block], activation("Add")))])
    y = g.op("EXPAND_DIMS", [y, 1]) if count == 1 else y
    w = g.weights([4, 2 * count - 1, 3, 2], dtype, axis=0)
    table = activation("Conv2D", "RELU6", padding=padding, strideW=1, strideH=1)
    y = g.rescaled("CONV_2D", [y, w, g.bias(y, w, 4)], table)
    y = g.op("SQUEEZE", [y], options("Squeeze", squeezeDims=[1])) if count == 1 else y
    g.op("BATCH_TO_SPACE_ND", [y, block, pairs([0] * count, spare)])
    return g


@pytest.mark.parametrize(
    ("shape", "block"),
    [([1, None, None, 2], [2, 3]), ([None, None, 2], [4]), ([1, 9, 10, 2], [3, 2]), ([1, 9, 2], [2])],
)
def test_a_convolution_between_the_block_operators_is_one_dilated_convolution(tmp_path, shape, block):
    conversion = check(dilated(shape, block).save(tmp_path), "onnx")
    [conv] = [node for node in onnx.load(conversion.files[0]).graph.node if node.op_type == "Conv"]
    assert onnx.helper.get_node_attr_value(conv, "dilations")[-len(block) :] == block


@pytest.mark.parametrize("variant", [{"dtype": "int8"}, {"padding": SAME}])
def test_the_block_operators_take_any_size_by_themselves(tmp_path, variant):
    conversion = check(dilated([None, None, None, 2], [2, 3], **variant).save(tmp_path), "onnx")
    assert operators(conversion)["Reshape"] >= 4


def test_these_forms_reach_ncnn_with_open_sizes(tmp_path):
    assert operators(check(dilated([1, None, None, 2], [2, 3]).save(tmp_path), "ncnn")) == {"Convolution": 1}
    assert "GridSample" not in operators(check(resized("int8", 2, 1, halfPixelCenters=True).save(tmp_path), "ncnn"))
    assert check(resized("int8", halfPixelCenters=True).save(tmp_path), "ncnn").inputs[0].shape == (1, None, None, 2)
