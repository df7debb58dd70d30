"""Activations, arithmetic, norms and reductions: onnxruntime's own operator against its pieces in TOSA."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.harness import check
from tests.networks import Network

FUNCTIONS = """Asin Acos Atan Asinh Atanh Cosh Sinh Tan Round Sign Celu Elu Gelu HardSigmoid HardSwish LeakyRelu
    Mish Selu Shrink Softplus Softsign"""


def functions(n):
    x = n.op("Mul", n.input(4, 33), 0.999)
    for kind in FUNCTIONS.split():
        n.op(kind, x)
    n.op("Acosh", n.op("Add", x, 2.0))
    n.op("Gelu", x, approximate="tanh")
    n.op("LeakyRelu", x, alpha=-1.5)
    n.op("Celu", x, alpha=0.5)
    n.op("ThresholdedRelu", x, alpha=0.25)
    n.op("PRelu", x, n.weights(33))
    n.op("Sum", x, n.weights(4, 1), x)
    n.op("Mean", x, n.weights(33), x)


def large_and_small_arguments(n):
    x = n.input(200)
    for scale in (1e-3, 60.0):
        for kind in ("Atan", "Asinh", "Sinh", "Softplus", "Mish", "Gelu", "Softsign"):
            n.op(kind, n.op("Mul", x, scale))
    n.op("Round", n.op("Concat", n.op("Mul", x, 1e-3), n.op("Mul", x, 60.0), axis=0))
    n.op("Round", n.op("Div", n.op("Round", n.op("Mul", x, 20.0)), 2.0))  # ties
    n.op("Asinh", n.op("Mul", x, 1e30))


def special_values(n):
    x = n.input(50)
    odd = n.op("Concat", x, np.array([np.inf, -np.inf, np.nan, 0], np.float32), axis=0)
    for result in (n.op("IsNaN", odd), n.op("IsInf", odd), n.op("IsInf", odd, detect_negative=0)):
        n.op("Where", result, 5.0, n.op("Pad", x, [0, 4]))


def powers(n):
    x = n.op("Mul", n.input(4, 33), 2.0)
    for exponent in (2.0, 7.0, 101.0):
        n.op("Pow", x, exponent)
    for exponent in (0.5, -0.5, 1.7, -3.0):
        n.op("Pow", n.op("Add", x, 2.5), exponent)
    n.op("Pow", x, n.random.integers(0, 5, 33).astype(np.float32))
    n.op("Pow", n.op("Relu", x), n.op("Abs", x))
    n.op("Pow", n.input(9, dtype=np.int32), np.int32(3))


def quotients(n):
    divisors = np.arange(1, 201, dtype=np.float32) * (-1) ** np.arange(200, dtype=np.float32)
    multiples = n.op("Mul", n.op("Round", n.op("Mul", n.input(200), 40.0)), divisors)
    for kind in ("Floor", "Ceil"):  # 41 * (1 / 41) is below 1
        n.op(kind, n.op("Div", multiples, divisors))
    n.op("Mod", n.op("Add", multiples, n.op("Round", n.input(200))), divisors, fmod=1)
    for dtype in (np.int8, np.int32):
        whole, by = n.input(8, 4, dtype=dtype), np.array([-7, -2, 3, 11], dtype)
        n.op("Div", whole, by)
        n.op("Mod", whole, by)
        n.op("Mod", whole, by, fmod=1)


def norms(n):
    x = n.op("Mul", n.input(2, 6, 3, 5), 4.0)
    channels = n.weights(6), n.weights(6)
    for axis in (1, -1):
        n.op("Softmax", n.op("Mul", x, 50.0), axis=axis)
        n.op("LogSoftmax", x, axis=axis)
        n.op("LpNormalization", x, axis=axis, p=abs(axis - 1) // 2 + 1)
    n.op("LayerNormalization", x, n.weights(3, 5), n.weights(3, 5), axis=2, epsilon=0.1)
    n.op("InstanceNormalization", x, *channels)
    n.op("GroupNormalization", x, *channels, num_groups=3)
    n.op("BatchNormalization", x, *channels, n.weights(6), n.weights(6, low=0.1))
    n.op("MeanVarianceNormalization", x)
    n.op("LRN", x, size=3, alpha=0.3, bias=2.0)


def reductions(n):
    x = n.input(2, 3, 4, 5)
    for kind in ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"):
        n.op(f"Reduce{kind}", x, [1, -1], keepdims=0)
        n.op(f"Reduce{kind}", x, [2])
    n.op("ReduceLogSum", n.op("Abs", x))
    n.op("ReduceProd", n.op("Mod", n.input(3, 7, dtype=np.int32), np.int32(9), fmod=1), [1])
    for kind in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"):
        n.op(kind, x)
    for exclusive, reverse in np.ndindex(2, 2):
        n.op("CumSum", x, -1, exclusive=exclusive, reverse=reverse)


def rankings(n):
    ties = n.op("Round", n.op("Mul", n.input(6, 9), 2.0))
    for x in (ties, n.op("Cast", ties, to=TensorProto.INT32)):
        for kind in ("ArgMax", "ArgMin"):
            n.op(kind, x, axis=1, select_last_index=1)
            n.op(kind, x, axis=0, keepdims=0)
        n.many("TopK", 2, x, [4], axis=1)
        n.many("TopK", 2, x, [2], axis=0, largest=0)
    n.op("Hardmax", ties)


def half_precision(n):
    x = n.op("Mul", n.input(3, 700, dtype=np.float16), np.float16(512))  # its squares overflow
    n.op("LayerNormalization", x, np.ones(700, np.float16))
    n.op("ReduceMean", n.op("Abs", x), [1])
    n.op("Softmax", x)


MODELS = [functions, large_and_small_arguments, special_values, powers, quotients, norms, reductions, rankings]


@pytest.mark.parametrize("build", [*MODELS, half_precision])
def test_the_pieces_compute_the_operator(build, tmp_path):
    build(n := Network())
    check(n.save(tmp_path), "tosa")
