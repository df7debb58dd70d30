"""Operators with a quantized form, a family to a model. Each function adds its family to a graph, in one type."""

import itertools

import numpy as np

from tests.frontends.tflite.building import SAME, VALID, activation, options


def _weight_type(dtype):
    return "int8" if dtype == "int16" else dtype


def _window(table, kind, padding, stride, **fields):
    return activation(table, kind, padding=padding, strideW=stride, strideH=3 - stride, **fields)


def convolutions(g, dtype, weights=None):
    x, weights = g.input([2, 13, 10, 4], dtype), weights or _weight_type(dtype)
    for kind, padding, stride, dilation, depth in [
        ("NONE", SAME, 2, 1, 4),
        ("RELU6", VALID, 1, 2, 4),
        ("RELU_N1_TO_1", SAME, 1, 1, 2),
    ]:
        w = g.weights([6, 3, 2, depth], weights, axis=0 if stride == 1 else None)
        window = _window("Conv2D", kind, padding, stride, dilationHFactor=dilation)
        g.rescaled("CONV_2D", [x, w, g.bias(x, w, 6)], window, reach=8)
    for multiplier, padding in [(1, SAME), (2, VALID)]:
        w = g.weights([1, 3, 3, 4 * multiplier], weights, axis=3)
        window = _window("DepthwiseConv2D", "RELU", padding, 2, depthMultiplier=multiplier)
        g.rescaled("DEPTHWISE_CONV_2D", [x, w, g.bias(x, w, 4 * multiplier)], window)
    for padding, size in [(SAME, [2, 13, 19, 5]), (VALID, [2, 15, 21, 5])]:
        w = g.weights([5, 3, 3, 4], weights.replace("int4", "int8"), axis=0)
        window = _window("TransposeConv", "NONE", padding, 2)
        g.rescaled("TRANSPOSE_CONV", [g.constant(size), w, x, g.bias(x, w, 5)], window, dtype=dtype, reach=8)


def products(g, dtype, weights=None):
    x, weights = g.input([3, 20, 16], dtype), weights or _weight_type(dtype)
    for axis, keeps, kind, asymmetric in [(None, False, "NONE", False), (0, True, "RELU", True)]:
        w = g.weights([24, 16], weights, axis)
        table = activation("FullyConnected", kind, keepNumDims=keeps, asymmetricQuantizeInputs=asymmetric)
        g.rescaled("FULLY_CONNECTED", [x, w, g.bias(x, w, 24) if keeps else None], table, reach=8)
    if weights == "int8" and dtype != "int16":
        table = options("BatchMatMul", adjY=True, asymmetricQuantizeInputs=True)
        g.rescaled("BATCH_MATMUL", [x, g.weights([12, 16], weights)], table, reach=8)
    if dtype != "uint8" and weights == _weight_type(dtype):
        g.rescaled("BATCH_MATMUL", [x, g.input([1, 20, 9], dtype)], options("BatchMatMul", adjX=True), reach=64)


def arithmetic(g, dtype):
    x, y, row = g.input([4, 30, 16], dtype), g.input([4, 30, 16], dtype), g.input([16], dtype)
    for kind, (other, fused) in itertools.product(["Add", "Sub", "Mul"], [(y, "NONE"), (row, "RELU6")]):
        g.rescaled(kind.upper(), [x, other], activation(kind, fused), reach=8)
    twin = g.input([30, 1], dtype, x.q)
    g.op("MAXIMUM", [x, twin])
    g.op("MINIMUM", [x, twin])
    if dtype != "int16":
        g.rescaled("PRELU", [x, g.weights([16], dtype)])
        divisor = g.constant(np.arange(50, 66), dtype, x.q and (np.float32(0.01), 20))
        g.op("DIV", [x, divisor], activation("Div"), q=x.q and (np.float32(0.03), x.q[1]))
        for kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
            g.op(kind, [x, y], dtype="bool")
    if dtype in ("float32", "int8"):
        g.rescaled("SQUARED_DIFFERENCE", [x, y], reach=40)


def _unit(dtype, low):
    """The range from `low` to 1, as the kernels of bounded curves insist on it."""
    if dtype in ("int8", "uint8"):
        return np.float32((1 - low) / 256), (0 if low else -128) + 128 * (dtype == "uint8")
    return (np.float32(2**-15), 0) if dtype == "int16" else None


def curves(g, dtype):
    x = g.input([8, 256], dtype)
    for kind in ("RELU", "RELU6", *("RELU_N1_TO_1", "RELU_0_TO_1") * (dtype != "int16")):
        g.rescaled(kind, [x])
    g.rescaled("LEAKY_RELU", [x], options("LeakyRelu", alpha=0.3))
    g.op("LOGISTIC", [x], q=_unit(dtype, 0))
    g.op("TANH", [x], q=_unit(dtype, -1))
    g.rescaled("GELU", [x], options("Gelu", approximate=dtype == "int8"))
    if dtype != "int16":
        g.rescaled("HARD_SWISH", [x])
    if dtype in ("float32", "int8"):
        g.rescaled("ELU", [x])
    if dtype != "uint8":
        g.rescaled("EXP", [x], reach=30)
        positive = g.rescaled("ABS", [x])
        floor = g.constant(0.5 if x.q is None else positive.q[1] + int(0.5 / positive.q[0]), dtype, positive.q)
        positive = g.op("MAXIMUM", [positive, floor])
        for kind in ("LOG", "RSQRT", "SQRT"):
            g.rescaled(kind, [positive], reach=2)


def rows(g, dtype):
    x = g.input([6, 20, 12], dtype)
    g.op("SOFTMAX", [x], options("Softmax", beta=1.0), q=_unit(dtype, 0))
    g.op("SOFTMAX", [x], options("Softmax", beta=0.6), q=_unit(dtype, 0))
    if dtype != "int16":
        g.op("L2_NORMALIZATION", [x], activation("L2Norm"), q=_unit(dtype, -1))
        q = x.q and (np.float32(16 / 256), 127 + 128 * (dtype == "uint8"))
        g.op("LOG_SOFTMAX", [x], q=q)
        g.op("ARG_MAX", [x, -1], options("ArgMax", outputType=2), dtype="int32")
        g.op("ARG_MIN", [x, 1], options("ArgMin", outputType=4), dtype="int64")
    g.op("TOPK_V2", [x, 3], outputs=[g.tensor([], dtype, x.q), g.tensor([], "int32")])
    for axes, keeps in [([1], True), ([0, -1], False)]:
        table = options("Reducer", keepDims=keeps)
        g.rescaled("MEAN", [x, axes], table, reach=1.5)
        g.rescaled("SUM", [x, axes], table, reach=60)
        g.op("REDUCE_MAX", [x, axes], table)
        g.op("REDUCE_MIN", [x, axes], table)


def images(g, dtype):
    x = g.input([2, 9, 12, 4], dtype)
    for kind, (padding, fused) in itertools.product(["AVERAGE", "MAX"], [(SAME, "NONE"), (VALID, "RELU_N1_TO_1")]):
        g.op(f"{kind}_POOL_2D", [x], _window("Pool2D", fused, padding, 2, filterWidth=3, filterHeight=2))
    for size, (corners, half) in itertools.product([[18, 24], [13, 7]], [(0, 0), (1, 0), (0, 1)]):
        fields = {"alignCorners": corners, "halfPixelCenters": half}
        g.op("RESIZE_BILINEAR", [x, size], options("ResizeBilinear", **fields))
        g.op("RESIZE_NEAREST_NEIGHBOR", [x, size], options("ResizeNearestNeighbor", **fields))


def moves(g, dtype):
    x = g.rescaled("RELU", [g.input([2, 4, 6, 4], dtype)])
    other = g.input([2, 4, 6, 4], dtype, x.q)

    def several(count):
        return [g.tensor([], dtype, x.q) for _ in range(count)]

    g.op("RESHAPE", [g.op("TRANSPOSE", [x, [0, 3, 1, 2]]), [8, -1]])
    g.op("SQUEEZE", [g.op("EXPAND_DIMS", [x, -2])], options("Squeeze", squeezeDims=[3]))
    g.op(
        "CONCATENATION",
        [x, g.input([2, 1, 6, 4], dtype) if dtype == "uint8" else other],
        options("Concatenation", axis=-3),
    )
    g.op("PACK", [x, other], options("Pack", valuesCount=2, axis=2))
    g.op("UNPACK", [x], options("Unpack", num=2, axis=0), outputs=several(2))
    g.op("SPLIT", [2, x], options("Split", numSplits=3), outputs=several(3))
    g.op("SPLIT_V", [x, [1, -1], 3], options("SplitV", numSplits=2), outputs=several(2))
    g.op("SLICE", [x, [0, 1, 2, 0], [1, -1, 3, 4]])
    g.op("STRIDED_SLICE", [x, [1, 3, 0], [2, 0, 6], [1, -1, 2]], options("StridedSlice", shrinkAxisMask=1, endMask=2))
    g.op("REVERSE_V2", [x, [1]])
    g.op("PAD", [x, [[0, 0], [1, 2], [0, 1], [0, 0]]])
    g.op("PADV2", [x, [[0, 0], [1, 2], [0, 1], [1, 0]], g.constant(7, dtype, x.q)])
    g.op("MIRROR_PAD", [x, [[0, 0], [1, 2], [2, 1], [0, 0]]], options("MirrorPad", mode=dtype == "int8"))
    g.op("BATCH_TO_SPACE_ND", [g.op("SPACE_TO_BATCH_ND", [x, [2, 2], [[1, 1], [0, 2]]]), [2, 2], [[0, 1], [1, 0]]])
    g.op("GATHER", [x, [[3, 0], [1, 1]]], options("Gather", axis=2))
    g.op("GATHER_ND", [x, [[1, 3], [0, 2]]])
    g.op("BROADCAST_TO", [x, [2, 2, 4, 6, 4]])
    g.op("SELECT_V2", [g.input([6, 1], "bool"), x, other], dtype=dtype, q=x.q)
    if dtype != "int16":
        g.op("TILE", [x, [1, 2, 1, 2]])
        g.op("DEPTH_TO_SPACE", [x], options("DepthToSpace", blockSize=2))
        g.op("SPACE_TO_DEPTH", [x], options("SpaceToDepth", blockSize=2))
    if x.q:
        g.op("RESHAPE", [g.op("DEQUANTIZE", [x], dtype="float32"), [-1, 4]])


FAMILIES = [convolutions, products, arithmetic, curves, rows, images, moves]
