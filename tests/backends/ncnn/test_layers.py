"""Each family of layers against onnxruntime. Sizes are odd, and long enough to reach ncnn's vector code."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto

import bridge
from tests.harness import check, operators
from tests.networks import Network


def functions(n):
    x = n.input(1, 3, 5, 7)
    names = """Abs Neg Floor Ceil Round Sign Exp Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Erf Relu Sigmoid Tanh Mish
        HardSwish HardSigmoid Elu Selu Celu Gelu LeakyRelu Softplus Softsign"""
    for kind in names.split():
        n.op(kind, x)
    positive = n.op("Add", x, 1.5)
    for kind in ("Log", "Sqrt", "Reciprocal"):
        n.op(kind, positive)
    n.op("Reciprocal", n.op("Sqrt", positive))
    n.op("Gelu", x, approximate="tanh")
    n.op("HardSigmoid", x, alpha=-0.7, beta=0.3)
    n.op("Clip", x, -0.25, None)
    n.op("Clip", x, None, n.op("ReduceMean", x, keepdims=0))
    n.op("PRelu", x, n.weights(3, 1, 1))
    n.op("PRelu", x, n.weights(7))


def powers(n):
    x = n.input(4, 33)
    for exponent in (0.0, 1.0, 2.0, 3.0, 101.0):
        n.op("Add", n.op("Pow", x, exponent), x)
    n.op("Pow", n.op("Sub", x, 2.0), -3.0)
    n.op("Pow", n.op("Abs", x), 1.7)
    n.op("Pow", 2.0, x)
    n.op("Pow", x, n.random.integers(1, 5, 33).astype(np.float32))


def whole_quotients(n):
    whole = n.op("Mul", n.op("Round", n.op("Mul", n.input(200), 40.0)), 3.0)
    for kind in ("Floor", "Ceil"):
        n.op(kind, n.op("Div", whole, np.full(200, 3, np.float32) * (-1) ** np.arange(200, dtype=np.float32)))


def broadcasts(n):
    shapes = [(), (3,), (3, 1), (3, 3), (2, 1, 3), (1, 3, 3, 3), (2, 1, 3, 1), (2, 1, 2, 1, 3), (1, 2, 1, 2, 1, 3, 1)]
    tensors = [(shape, n.input(*shape)) for shape in shapes]
    kinds = itertools.cycle(("Add", "Sub", "Mul", "Max", "Min"))
    for (first, x), (second, y) in itertools.permutations(tensors, 2):
        if all(1 in pair or pair[0] == pair[1] for pair in zip(first[::-1], second[::-1], strict=False)):
            n.op(next(kinds), x, y)
            n.op(next(kinds), n.weights(*first), y)
    n.op("Div", tensors[3][1], n.op("Add", tensors[1][1], 3.0))
    n.op("Add", n.op("Mul", tensors[3][1], 0.5), n.op("Mul", n.input(3, 3), -2.0))


def logic(n):
    x, y = (n.op("Round", n.op("Mul", n.input(*shape), 2.0)) for shape in ((5, 19), (19,)))
    tests = [n.op(kind, x, y) for kind in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")]
    for kind in ("And", "Or", "Xor"):
        n.op(kind, tests[2], n.op("LessOrEqual", x, 1.0))
    n.op("Not", n.op("Greater", x, 0.0))
    n.op("Where", n.op("Less", 0.0, y), x, n.weights(5, 1))
    n.op("Cast", n.op("Cast", x, to=TensorProto.BOOL), to=TensorProto.FLOAT)


def convolutions(n):
    for batch, spatial in itertools.product((1, 2), (1, 2, 3)):
        x, kernel = n.input(batch, 4, *(9, 8, 7)[:spatial]), (3, 2, 1)[:spatial]
        window = {"strides": [2, 1, 3][:spatial], "pads": [*[1, 0, 0][:spatial], *[2, 1, 0][:spatial]]}
        n.op("Conv", x, n.weights(5, 4, *kernel), n.weights(5), dilations=[1, 2, 1][:spatial], **window)
        n.op("Conv", x, n.weights(6, 2, *kernel), group=2, auto_pad="SAME_LOWER")
        n.op("Conv", x, n.weights(8, 1, *kernel), n.input(8), group=4)
        n.op("Conv", x, n.weights(3, 4, *(9, 8, 7)[:spatial]), n.weights(3))
        extra = [1, 0, 2][:spatial]
        n.op("ConvTranspose", x, n.weights(4, 3, *kernel), n.weights(6), group=2, output_padding=extra, **window)


def pooling(n):
    for batch, spatial in itertools.product((1, 2), (1, 2, 3)):
        x = n.input(batch, 3, *(8, 9, 6)[:spatial])
        window = {"kernel_shape": [3, 2, 2][:spatial], "strides": [2] * spatial}
        for ceil_mode, pads in ((0, [1] * spatial + [0] * spatial), (1, [1, 0, 0][:spatial] * 2)):
            n.op("MaxPool", x, ceil_mode=ceil_mode, pads=pads, **window)
            for counted in (0, 1):
                n.op("AveragePool", x, ceil_mode=ceil_mode, pads=pads, count_include_pad=counted, **window)
        n.op("GlobalAveragePool", x)
        n.op("GlobalMaxPool", x)
        n.op("MaxPool", x, dilations=[2] * spatial, **window)


def products(n):
    for left, right in [
        ((5,), (5,)),
        ((3, 5), (5,)),
        ((5,), (2, 5, 4)),
        ((2, 3, 5), (5, 4)),
        ((2, 1, 3, 5), (3, 5, 4)),
    ]:
        x = n.input(*left)
        n.op("MatMul", x, n.input(*right))
        n.op("MatMul", x, n.weights(*right))
        n.op("MatMul", n.weights(*left), n.input(*right))
    x = n.input(5, 3)
    n.op("Gemm", x, n.weights(4, 5), n.weights(4), transA=1, transB=1, alpha=0.5, beta=2.0)
    n.op("Gemm", x, n.input(3, 2), n.weights(5, 1))
    n.op("MatMul", x, n.op("Transpose", n.input(7, 3)))
    n.op("Einsum", x, n.input(2, 3), equation="ij,kj->ki")


def transposes(n):
    for shape in ((2, 3), (2, 3, 5), (2, 3, 4, 5)):
        x = n.input(*shape)
        for perm in itertools.permutations(range(len(shape))):
            n.op("Transpose", x, perm=perm)
    x = n.input(2, 3, 1, 2, 3, 2, 2)
    for _ in range(8):
        n.op("Transpose", x, perm=n.random.permutation(7).tolist())


def movement(n):
    for shape in ((9,), (5, 9), (1, 4, 5, 9), (2, 4, 5, 9), (2, 3, 4, 5, 3, 9)):
        x, rank = n.input(*shape), len(shape)
        axes = list(range(shape[0] == 1, rank))
        for start, end, step in ((1, 99, 1), (0, 99, 2), (-1, -99, -1), (-1, 0, -3)):
            n.op("Slice", x, *([each] * len(axes) for each in (start, end)), axes, [step] * len(axes))
        for mode in ("constant", "edge", "reflect", "wrap"):
            n.op("Pad", x, [1] * 2 * len(axes), 0.5, axes, mode=mode)
        n.op("Pad", x, [-2, 3], None, [-1])
        n.op("Tile", x, [2] + [1] * (rank - 2) + [3] * (rank > 1))
        n.op("Expand", n.op("Unsqueeze", x, [rank]), [2])
        n.op("Concat", *n.many("Split", 2, x, [2, 7], axis=-1)[::-1], n.weights(*shape), axis=-1)
        n.op("Concat", x, x, axis=0)
    for batch in (1, 2):
        image = n.input(batch, 8, 4, 6)
        n.op("SpaceToDepth", image, blocksize=2)
        for mode in ("DCR", "CRD"):
            n.op("DepthToSpace", image, blocksize=2, mode=mode)
    n.op("Trilu", n.input(2, 4, 5), 1)


def reductions(n):
    x = n.input(2, 3, 2, 3, 5)
    kinds = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp", "SumSquare")
    every = (axes for count in range(1, 6) for axes in itertools.combinations(range(5), count))
    for index, axes in enumerate(every):
        n.op(f"Reduce{kinds[index % len(kinds)]}", x, list(axes), keepdims=index % 2)
    ties = n.op("Round", x)
    for axis in range(5):
        n.op("Softmax", x, axis=axis)
        n.op("LogSoftmax", x, axis=axis)
        n.op("CumSum", x, axis, exclusive=axis % 2, reverse=axis // 3)
        n.op("ArgMax", ties, axis=axis, select_last_index=axis % 2)
        n.op("ArgMin", ties, axis=axis, keepdims=0)
    n.many("TopK", 2, x, [3])


def norms(n):
    for shape in ((1, 6, 5, 7), (2, 6, 9)):
        x = n.input(*shape)
        n.op("LayerNormalization", x, n.weights(shape[-1]), n.weights(shape[-1]))
        n.op("LayerNormalization", x, n.weights(*shape[1:]), axis=1, epsilon=0.1)
        n.op("LayerNormalization", x, n.input(shape[-1]))
        n.op("InstanceNormalization", x, n.weights(6), n.weights(6))
        n.op("GroupNormalization", x, n.weights(6), n.weights(6), num_groups=3)
        n.op("BatchNormalization", x, n.weights(6), n.weights(6), n.weights(6), n.weights(6, low=0.5))
        n.op("LpNormalization", x, axis=1)


def gathers(n):
    x = n.input(4, 7, 3)
    n.op("Gather", n.weights(1000, 8), n.input(2, 5, dtype=np.int64))
    n.op("Gather", x, n.input(6, dtype=np.int32), axis=1)
    for indices in (2, [-1, 0], [0, 2, 4, 6], [6, 1, 5, 0, 3, 3, 2]):
        n.op("Gather", x, indices, axis=1)
    n.op("GatherND", x, n.input(4, 2, 2, dtype=np.int64), batch_dims=1)
    n.op("GatherElements", x, n.input(2, 9, 3, dtype=np.int64), axis=1)


def resizing(n):
    x = n.input(1, 3, 5, 8)
    coordinate_modes = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric")
    for coordinate_mode, sizes in itertools.product(coordinate_modes, ([10, 24], [3, 11], [1, 8])):
        given = {"coordinate_transformation_mode": coordinate_mode}
        n.op("Resize", x, None, None, [1, 3, *sizes], mode="linear", **given)
        for rounding in ("floor", "round_prefer_floor"):
            n.op("Resize", x, None, None, [1, 3, *sizes], nearest_mode=rounding, **given)
    for coordinate_mode in ("half_pixel", "align_corners"):
        n.op("Resize", x, None, None, [1, 3, 9, 13], mode="cubic", coordinate_transformation_mode=coordinate_mode)
    for policy, mode in itertools.product(("not_larger", "not_smaller"), ("nearest", "linear")):
        n.op("Resize", x, None, None, [10, 24], axes=[2, 3], mode=mode, keep_aspect_ratio_policy=policy)
    n.op("Resize", n.input(2, 3, 5), None, np.float32([1, 1, 2]), mode="linear")
    n.op("Resize", n.input(1, 2, 2, 3, 4), None, np.float32([1, 1, 2, 2, 1.5]), mode="linear")


@pytest.mark.parametrize(
    "family",
    [
        *(functions, powers, whole_quotients, broadcasts, logic, convolutions, pooling, products),
        *(transposes, movement, reductions, norms, gathers, resizing),
    ],
)
def test_layers_compute_what_onnxruntime_does(tmp_path, family):
    family(n := Network())
    check(n.save(tmp_path), "ncnn")


@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_stays_one_layer_and_other_forms_are_unrolled(tmp_path, kind, gates):
    n, states = Network(), 1 + (kind == "LSTM")
    usual = {"hidden_size": 6} | ({"linear_before_reset": 1} if kind == "GRU" else {})
    for direction, sides in (("forward", 1), ("reverse", 1), ("bidirectional", 2)):
        weights = n.weights(sides, 6 * gates, 5), n.weights(sides, 6 * gates, 6), n.weights(sides, 12 * gates)
        starts = [n.input(sides, 1, 6) for _ in range(states)]
        n.many(kind, 1 + states, n.input(4, 1, 5), *weights, None, *starts, direction=direction, **usual)
        n.op(kind, n.input(4, 1, 5), *weights[:2], direction=direction, **usual)
        n.op(kind, n.input(3, 2, 5), *weights, direction=direction, clip=0.5, **usual)
    assert operators(check(n.save(tmp_path), "ncnn"))[kind] == 6


def test_shuffles_that_exporters_spell_out_become_their_layers(tmp_path):
    n = Network()
    x = n.op("Relu", n.input(1, 8, 3, 5))
    n.op("Reshape", n.op("Transpose", n.op("Reshape", x, [1, 2, 4, 3, 5]), perm=[0, 2, 1, 3, 4]), [1, 8, 3, 5])
    n.op("Reshape", n.op("Transpose", n.op("Reshape", x, [1, 2, 2, 2, 3, 5]), perm=[0, 1, 4, 2, 5, 3]), [1, 2, 6, 10])
    assert operators(check(n.save(tmp_path), "ncnn")) == {"ReLU": 1, "ShuffleChannel": 1, "PixelShuffle": 1}


def test_a_half_precision_model_runs_in_float32(tmp_path):
    n = Network()
    n.op("Tanh", n.op("MatMul", n.input(3, 8, dtype=np.float16), n.weights(8, 4).astype(np.float16)))
    conversion = check(n.save(tmp_path), "ncnn")
    assert conversion.inputs[0].dtype == np.float16
    assert "its float16 tensors are computed in float32" in conversion.notes


@pytest.mark.parametrize(("kind", "shape"), [("Conv", (2, 3, 3, 3)), ("MatMul", (7, 2)), ("Add", (5, 7))])
def test_a_nan_among_the_weights_is_refused(tmp_path, kind, shape):
    n = Network()
    weights = n.weights(*shape)
    weights.flat[3] = np.nan
    n.op(kind, n.input(1, 3, 5, 7), weights)
    with pytest.raises(bridge.UnsupportedError, match="a NaN among its constants"):
        bridge.convert(n.save(tmp_path), tmp_path, to="ncnn", verify=False)
