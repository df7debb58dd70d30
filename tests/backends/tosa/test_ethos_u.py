"""--npu gives what the source computes, in TOSA that Vela takes, or a refusal. Vela's part runs with `make peers`."""

import numpy as np
import pytest

import bridge
from tests.frontends.tflite.building import Graph, activation, options
from tests.harness import MODELS, check, operators
from tests.networks import Network
from tests.programs import assert_runs_on_npu
from tests.tosa import arm

NPUS = ["ethos-u55", "ethos-u65", "ethos-u85"]


def weights(n, *shape):
    return n.op("DequantizeLinear", n.integers(*shape), 0.004)


def transformer(n):
    x = n.qdq(n.input(1, 6, 8), 0.02, 3)
    normal = n.qdq(n.op("LayerNormalization", x, n.weights(8), n.weights(8)), 0.02)
    scores = n.qdq(n.op("MatMul", normal, n.op("Transpose", x, perm=[0, 2, 1])), 0.05)
    mixed = n.qdq(n.op("MatMul", n.qdq(n.op("Softmax", scores), 1 / 256, -128), x), 0.02)
    n.qdq(n.op("Reshape", n.op("Gelu", mixed), [6, 8]), 0.01, -100)


def windows(n):
    x = n.qdq(n.input(1, 2, 9, 10), 0.02, -7)
    n.qdq(n.op("Conv", x, weights(n, 3, 2, 3, 5), strides=[4, 5], pads=[1, 2, 1, 0], dilations=[2, 1]), 0.02)
    n.qdq(n.op("ConvTranspose", x, weights(n, 2, 3, 3, 2), strides=[3, 2], pads=[1, 0, 0, 1]), 0.02)
    n.qdq(n.op("ConvTranspose", x, weights(n, 2, 3, 2, 2), strides=[2, 2]), 0.02)
    n.qdq(n.op("MaxPool", x, kernel_shape=[3, 3], strides=[4, 4], pads=[1] * 4), 0.02, -7)


def resizes(n):
    x = n.qdq(n.input(1, 2, 4, 5), 0.02, -7)
    for mode, sizes in (("nearest", [8, 10]), ("nearest", [12, 7]), ("linear", [8, 10]), ("linear", [7, 3])):
        n.qdq(n.op("Resize", x, None, None, [1, 2, *sizes], mode=mode), 0.02, -7)


def sixteen_bits(n):
    x = n.qdq(n.input(2, 6, 6), 1e-4, 5000, np.int16)
    y = n.qdq(n.op("MatMul", x, weights(n, 6, 6)), 1e-4, -900, np.int16)
    n.qdq(n.op("MatMul", n.qdq(n.op("Tanh", y), 2**-15, 0, np.int16), x), 4e-4, 77, np.int16)


def final_sum(n):
    n.op("ReduceSum", n.qdq(n.input(3, 16, 5), 0.02, -30), [1], keepdims=0)


def moves(n):
    narrow, wide = n.input(3, 5, 4, dtype=np.int8), n.input(2, 7, dtype=np.int32)
    for x in (narrow, wide):
        n.op("Slice", x, [-1], [-100], [-1], [-1])
        n.op("Gather", x, [4, 0, 0, 1, 2], axis=1)
    n.op("ReduceMax", wide, [1])
    n.op("ReduceMin", wide, [0])
    n.op("ArgMax", narrow, axis=1)


NETWORKS = [transformer, windows, resizes, sixteen_bits, final_sum, moves]


def saved(build, tmp_path):
    build(n := Network())
    return n.save(tmp_path)


@pytest.mark.parametrize("build", NETWORKS)
def test_the_u55_gets_what_the_source_computes(build, tmp_path):
    conversion = check(saved(build, tmp_path), "tosa", npu="ethos-u55", integer_io=True, exact=build is moves)
    assert "PRO-FP" not in conversion.summary
    assert "GATHER" not in operators(conversion)


@pytest.mark.parametrize("build", [windows, resizes])
def test_replacing_an_operator_changes_no_bit(build, tmp_path):
    source, results, counts = saved(build, tmp_path), [], []
    for npu in (None, "ethos-u55"):
        conversion = bridge.convert(source, tmp_path / "out.tosa", npu=npu, integer_io=True, verify=False)
        x = np.random.default_rng(0).choice(np.int8([-128, -7, 0, 1, 50, 127]), conversion.inputs[0].shape)
        results.append(arm.run_file(conversion.files[0].read_bytes(), [x], tmp_path))
        counts.append(operators(conversion))
    assert counts[0] != counts[1]
    arm.assert_same(*results)


@pytest.mark.peers
@pytest.mark.parametrize("npu", NPUS)
@pytest.mark.parametrize("build", NETWORKS)
def test_vela_agrees(build, npu, tmp_path):
    bridge.convert(saved(build, tmp_path), tmp_path / "out.tosa", npu=npu, integer_io=True, verify=False)
    assert_runs_on_npu(tmp_path / "out.tosa", npu)


@pytest.mark.parametrize("to", ["tosa", "mlir"])
def test_litert_stays_bit_for_bit(to, tmp_path):
    source = tmp_path / "digits.tflite"
    source.write_bytes((MODELS / "digits_int8.tflite").read_bytes())
    check(source, to, npu="ethos-u55", exact=True)


def test_litert_kernels_that_took_floats_or_a_gather(tmp_path):
    g = Graph()
    x, words = g.input([4, 6, 8], "int8"), g.input([40, 30], "int16")
    g.op("L2_NORMALIZATION", [x], activation("L2Norm"), q=(np.float32(1 / 128), 0))
    g.op("QUANTIZE", [g.op("SQUARE", [g.op("DEQUANTIZE", [x], dtype="float32", q=None)])], dtype="int8", q=(0.1, -128))
    g.op("LOGISTIC", [words], q=(np.float32(2**-15), 0))
    g.op("SOFTMAX", [words], options("Softmax", beta=1.0), q=(np.float32(2**-15), 0))
    conversion = check(g.save(tmp_path), "tosa", npu="ethos-u55")
    assert "PRO-FP" not in conversion.summary


def refusal(n, tmp_path, npu="ethos-u55", **keywords):
    with pytest.raises(bridge.UnsupportedError) as raised:
        bridge.convert(n.save(tmp_path), tmp_path / "out.tosa", npu=npu, **keywords)
    assert not (tmp_path / "out.tosa").exists()
    return {each.name: each.reason for each in raised.value.blockers}


def test_a_refusal_names_each_operator_in_the_way(tmp_path):
    n = Network()
    x = n.qdq(n.input(1, 2, 12, 12), 0.02)
    n.qdq(n.op("Relu", n.qdq(n.op("Floor", x), 0.02)), 0.02)
    n.qdq(n.op("AveragePool", x, kernel_shape=[9, 9], pads=[4] * 4), 0.02)
    reasons = refusal(n, tmp_path, integer_io=True)
    assert list(reasons) == ["Floor_2", "AveragePool_8"]
    assert "stays float" in reasons["Floor_2"]
    assert "a padded average over more than 8" in reasons["AveragePool_8"]
    assert list(refusal(n, tmp_path, "ethos-u85", integer_io=True)) == ["Floor_2"]


def test_float_ends_need_integer_io(tmp_path):
    n = Network()
    n.qdq(n.op("Sigmoid", n.qdq(n.input(4, 8), 0.05)), 1 / 256, -128)
    reasons = refusal(n, tmp_path)
    assert list(reasons) == ["QuantizeLinear_0", "DequantizeLinear_4"]
    assert all(reason.endswith("; give --integer-io") for reason in reasons.values())
    assert len(bridge.inspect(n.save(tmp_path), to="tosa", npu="ethos-u55").blockers) == 2
    assert not bridge.inspect(n.save(tmp_path), to="tosa", npu="ethos-u55", integer_io=True).blockers


def test_a_float_model_must_be_quantized_first(tmp_path):
    n = Network()
    n.op("Sigmoid", n.input(4))
    assert "quantize the model to int8 first" in refusal(n, tmp_path, "ethos-u85")["Sigmoid_0"]


@pytest.mark.parametrize(
    ("kind", "shapes", "cause"),
    [
        ("Div", [(4,), (4,)], "INTDIV"),
        ("Equal", [(4,), (4,)], "EQUAL"),
        ("Transpose", [(2, 20000)], "TRANSPOSE of int32"),
    ],
)
def test_what_only_the_u85_has(kind, shapes, cause, tmp_path):
    n = Network()
    n.op(kind, *(n.input(*shape, dtype=np.int32) for shape in shapes))
    (reason,) = refusal(n, tmp_path, "ethos-u65").values()
    assert reason.endswith("--npu ethos-u85")
    assert cause in reason
    bridge.convert(n.save(tmp_path), tmp_path / "out.tosa", npu="ethos-u85", verify=False)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"to": "onnx", "npu": "ethos-u55"}, "--npu applies to"), ({"to": "tosa", "npu": "u55"}, "npu must be one of")],
)
def test_usage_errors(keywords, message, tmp_path):
    with pytest.raises(bridge.UsageError, match=message):
        bridge.convert(MODELS / "digits_int8.tflite", tmp_path, **keywords)


def test_inspect_needs_a_target_for_an_npu():
    with pytest.raises(bridge.UsageError, match="give --to"):
        bridge.inspect(MODELS / "digits_int8.tflite", npu="ethos-u55")
