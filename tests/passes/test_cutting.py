import shlex
import shutil

import onnx
import pytest

import bridge
from bridge.tosa.graph import DType, Operator, Tensor
from tests.frontends.tflite.building import Graph
from tests.frontends.tosa.both import saved
from tests.harness import MODELS, check, operators
from tests.networks import Network
from tests.tosa import graphs


@pytest.mark.parametrize("suffix", ["tflite", "tosa"])
@pytest.mark.parametrize("to", ["onnx", "ncnn", "tosa"])
def test_a_model_ends_at_the_named_tensors(tmp_path, suffix, to):
    source = shutil.copy(MODELS / f"digits_int8.{suffix}", tmp_path / f"digits.{suffix}")
    images = [port for port in bridge.inspect(source, tensors=True).tensors if port.dtype == "int8"]
    wanted = images[3], images[1]
    conversion = check(source, to, outputs=[",".join(port.name for port in wanted)])
    assert [(port.name, port.shape) for port in conversion.outputs] == [(port.name, port.shape) for port in wanted]


def detector(folder):
    n = Network()
    features = n.op("Relu", n.op("MatMul", n.input(1, 9, 6), n.weights(6, 4)))
    scores = n.op("Sigmoid", n.op("Transpose", features, perm=[0, 2, 1]))
    n.op("Neg", n.op("NonMaxSuppression", n.op("Abs", features), scores, [3]))
    return n.save(folder)


def test_a_refusal_suggests_the_cut_that_works(tmp_path):
    with pytest.raises(bridge.UnsupportedError, match="NonMaxSuppression") as refusal:
        check(source := detector(tmp_path), "ncnn")
    flag, names = shlex.split(str(refusal.value).splitlines()[-1])[-2:]
    assert (flag, names) == ("--outputs", "Abs_4:0,Sigmoid_3:0")
    assert operators(check(source, "ncnn", outputs=names))["Sigmoid"] == 1


def test_an_unknown_name_gets_its_neighbours(tmp_path):
    with pytest.raises(bridge.BridgeError, match="similar names are 'Relu_1:0'"):
        check(detector(tmp_path), "onnx", outputs=["relu_1"])


# Each of these has two heads that end in an operator that no runtime knows, and an input that only such a one reads.
def custom_tflite(folder):
    g = Graph()
    x, extra = g.input([2, 3]), g.input([2, 3])
    heads = []
    for kind in ("TANH", "LOGISTIC"):
        heads.append(g.op(kind, [x], shape=[2, 3]))
        g.op("Decode", [heads[-1], extra], custom=b"?", shape=[2, 3])
    return g.save(folder), [g.table.tensors[head.index].name for head in heads]


def custom_onnx(folder):
    n = Network()
    x, extra = n.input(2, 3), n.input(2, 3)
    heads, ends = [], []
    for kind in ("Tanh", "Sigmoid"):
        heads.append(n.op(kind, x))
        ends.append(n.op("com.example.Decode", heads[-1], extra))
    model = n.model(*ends)
    for output in model.graph.output:
        output.type.CopyFrom(n.inputs[0].type)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx", heads


def custom_tosa(folder):
    s = graphs.Sketch()
    x, extra = s.input("fp32", 2, 3), s.input("fp32", 2, 3)
    attributes = graphs.custom().main.operators[-1].attributes
    heads, ends = [], []
    for kind in ("TANH", "SIGMOID"):
        heads.append(s.op(kind, x))
        ends.append(Tensor(f"decoded_{kind}", DType.FP32, (2, 3)))
        s.operators.append(Operator("CUSTOM", [heads[-1], extra], ends[-1:], attributes))
    return saved(s.graph(*ends), folder), [head.name for head in heads]


@pytest.mark.parametrize("build", [custom_tflite, custom_onnx, custom_tosa])
def test_the_source_runs_without_the_part_that_was_cut_off(tmp_path, build):
    source, heads = build(tmp_path)
    conversion = check(source, "onnx", outputs=heads, layers=True)
    assert [output.name for output in conversion.report.legs[0].outputs] == heads


@pytest.mark.parametrize(("name", "states"), [("t", 0), ("total", 1), ("s_out", 1)])
def test_a_cut_onnx_model_keeps_the_state_that_it_reads(tmp_path, name, states):
    text = """<ir_version: 10, opset_import: ["": 21]>
    main (float[3] x, float[3] s) => (float[3] y, float[3] s_out) <float[3] s = {1, 2, 3}> {
        t = Tanh(x)
        total = Add(t, s)
        y = Sigmoid(total)
        s_out = Mul(y, total)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    conversion = check(tmp_path / "model.onnx", "ncnn", outputs=[name])
    assert [output.name for output in conversion.report.legs[1].outputs] == [name, *["state s"] * states]


def test_a_tosa_model_ends_at_results_that_change_nothing(tmp_path):
    s = graphs.Sketch()
    first = s.op("IDENTITY", s.input("fp32", 2, 3))
    second = s.op("RESHAPE", s.op("TANH", first), graphs.shape(2, 3))
    names = [first.name, second.name]
    conversion = check(saved(s.graph(s.op("EXP", second)), tmp_path), "onnx", outputs=names)
    assert [port.name for port in conversion.outputs] == names


def test_an_unsigned_result_can_end_a_tosa_model(tmp_path):
    s = graphs.Sketch()
    operands = [
        graphs.const([value], dtype) for value, dtype in ((2**30, "int32"), (30, "int8"), (-128, "int8"), (0, "int8"))
    ]
    codes = s.op("RESCALE", s.input("int8", 64), *operands, **graphs.RESCALING | {"output_unsigned": True})
    check(saved(s.graph(s.op("CAST", codes, to="fp32")), tmp_path), "ncnn", outputs=[codes.name])
