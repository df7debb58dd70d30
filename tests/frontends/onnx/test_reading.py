"""ONNX files as exporters write them: old opsets, functions, control flow, quantized forms, and damage."""

import time

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import bridge
from tests.harness import check, operators
from tests.networks import Network


def from_text(folder, text, opset=21):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>'
    onnx.save(onnx.parser.parse_model(header + text), folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize("to", ["onnx", "ncnn"])
@pytest.mark.parametrize("opset", [7, 9, 10, 11, 13])
def test_old_opsets_keep_their_meaning(tmp_path, opset, to):
    n = Network(opset)
    x = n.input(1, 4, 5, 6)
    n.op("Softmax", x), n.op("LogSoftmax", x, axis=2), n.op("ReduceMean", x, axes=[1, 3], keepdims=0)
    n.many("Split", 2, x, axis=1)
    n.op("Dropout", n.op("Neg", x))
    n.op("MaxPool", x, kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_UPPER")
    n.op("ConvTranspose", x, n.weights(4, 2, 3, 3), strides=[2, 2], output_shape=[10, 12])
    if opset < 13:
        n.op("Squeeze", n.op("Unsqueeze", n.op("ReduceSum", x, axes=[2]), axes=[0]), axes=[3])
        n.many("Split", 2, x, axis=2, split=[1, 4])
    if opset < 11:
        n.op("Clip", x, max=0.25), n.op("Pad", x, pads=[0, 0, 1, 0, 0, 0, 0, 2], value=0.5)
    if opset < 10:
        n.op("Slice", x, starts=[1], ends=[-1], axes=[3]), n.many("TopK", 2, x, k=2)
    scales = np.float32([1, 1, 2, 1.5])
    for mode in ("nearest", "linear"):
        if opset == 7:
            n.op("Upsample", x, scales=scales.tolist(), mode=mode)
        else:
            n.op("Upsample" if opset == 9 else "Resize", x, *[np.float32([])] * (opset > 10), scales, mode=mode)
    check(n.save(tmp_path), to)


@pytest.mark.parametrize("to", ["onnx", "ncnn", "tosa"])
def test_a_newer_opset_is_kept_or_spelled_out(tmp_path, to):
    n = Network(23)
    x = n.op("RMSNormalization", n.input(1, 5, 8), n.weights(8))
    n.op("Attention", x, x, n.input(1, 5, 8), q_num_heads=2, kv_num_heads=2, is_causal=1)
    conversion = check(n.save(tmp_path), to)
    assert to != "onnx" or operators(conversion) == {"RMSNormalization": 1, "Attention": 1}


def test_the_axis_of_an_old_fourier_transform(tmp_path):
    n = Network(19)
    x = n.input(1, 4, 8, 2, 1)
    n.op("DFT", x), n.op("DFT", x, axis=2)
    check(n.save(tmp_path), "onnx")


def test_functions_are_inlined_with_their_attributes(tmp_path):
    text = """g (float[9] x) => (float[9] y) { t = local.leak <slope = 0.5> (x)  y = local.twice(t) }
        <domain: "local", opset_import: ["": 21]> leak <slope> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        twice (a) => (b) { c = local.leak <slope = 0.1> (a)  b = Add(c, a) }"""
    assert operators(check(from_text(tmp_path, text), "onnx")) == {"LeakyRelu": 2, "Add": 1}


def test_a_function_that_calls_itself_is_refused(tmp_path):
    text = """g (float[9] x) => (float[9] y) { y = local.f(x) }
        <domain: "local", opset_import: ["": 21, "local": 1]> f (a) => (b) { c = local.f(a)  b = local.f(c) }"""
    with pytest.raises(bridge.UnsupportedError, match="nest more than"):
        check(from_text(tmp_path, text), "onnx")


DYNAMIC = """g (float[batch, length, 4] x) => (float[batch, ?] y) <int64[1] minus = {-1}, int64 two = {2}> {
    batch = Shape <end = 1> (x)  sizes = Concat <axis = 0> (batch, minus)  rows = Reshape(x, sizes)
    count = Size(batch)  many = Greater(count, two)
    y = If(many) <then_branch = a () => (float[?, ?] p) { p = Abs(rows) },
                  else_branch = b () => (float[?, ?] q) { q = Sigmoid(rows) }> }"""


def test_dynamic_dimensions_keep_their_names(tmp_path):
    graph = onnx.load(check(from_text(tmp_path, DYNAMIC), "onnx").files[0]).graph
    assert [size.dim_param for size in graph.input[0].type.tensor_type.shape.dim] == ["batch", "length", ""]


def test_fixed_shapes_fold_shape_arithmetic_and_branches(tmp_path):
    source = from_text(tmp_path, DYNAMIC)
    with pytest.raises(bridge.BridgeError, match="--input-shape x=1,N,4"):
        check(source, "tosa")
    assert operators(check(source, "ncnn")) == {"Sigmoid": 1, "Reshape": 1}
    assert operators(check(source, "ncnn", input_shapes={"x": (1, 3, 4)})) == {"Sigmoid": 1, "Reshape": 1}


def test_a_loop_may_grow_what_it_carries(tmp_path):
    text = """g (float[2] x) => (float[?] y, float[?, 2] all) <int64 count = {3}, bool yes = {1}> {
        y, all = Loop(count, yes, x) <body = b (int64 i, bool go, float[?] v) => (bool on, float[?] w, float[2] s) {
            on = Identity(go)  w = Concat <axis = 0> (v, x)  s = Sin(x) }> }"""
    assert check(from_text(tmp_path, text), "onnx").outputs[0].shape == (None,)


def test_sequences_of_known_length_vanish(tmp_path):
    n = Network()
    parts = n.op("SplitToSequence", n.input(3, 4), keepdims=0)
    again = n.op("SequenceInsert", n.op("SequenceConstruct", n.op("SequenceAt", parts, -1)), n.input(4), 0)
    n.op("ConcatFromSequence", again, axis=1, new_axis=1)
    n.op("ConcatFromSequence", n.op("SequenceErase", n.op("SequenceErase", parts, -3)), axis=0)
    check(n.save(tmp_path), "ncnn", exact=True)


@pytest.mark.parametrize("to", ["onnx", "ncnn", "tosa"])
def test_qlinear_operators(tmp_path, to):
    n = Network()
    codes, wide = (0.02, np.uint8(120)), (0.08, np.uint8(128))
    x = n.op("QuantizeLinear", n.input(1, 3, 6, 6), *codes)
    kernel = n.integers(4, 3, 3, 3, dtype=np.uint8), n.weights(4, low=0.004, high=0.008), np.full(4, 128, np.uint8)
    y = n.op("QLinearConv", x, *codes, *kernel, *codes, np.int32([5, -900, 70, 0]), auto_pad="SAME_UPPER")
    gate = n.op("com.microsoft.QLinearSigmoid", y, *codes, *codes)
    y = n.op("com.microsoft.QLinearMul", y, *codes, gate, *codes, *codes)
    y = n.op("com.microsoft.QLinearConcat", *wide, x, *codes, y, *codes, axis=1)
    y = n.op("QLinearMatMul", y, *wide, n.integers(6, 5, dtype=np.uint8), 0.01, np.uint8(128), *wide)
    last = n.op("DequantizeLinear", y, *wide)
    model = n.model()
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(last, TensorProto.FLOAT, [1, 7, 6, 5]))
    onnx.save(model, tmp_path / "model.onnx")
    check(tmp_path / "model.onnx", to)


def test_operators_of_onnxruntimes_quantizer(tmp_path):
    n = Network(17)
    codes = 0.02, np.uint8(120)
    x = n.op("QuantizeLinear", n.input(1, 3, 5, 5), *codes)
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    y = n.op("com.microsoft.QLinearAveragePool", x, *codes, *codes, **window)
    y = n.op("com.microsoft.QLinearLeakyRelu", y, *codes, *codes, alpha=0.3)
    rows = n.op("Reshape", n.op("com.microsoft.QLinearAdd", y, *codes, y, *codes, *codes), [1, 27])
    weights = n.integers(4, 27), n.weights(4, low=0.004, high=0.008), np.zeros(4, np.int8)
    last = n.op("com.microsoft.QGemm", rows, *codes, *weights, np.int32([5, -900, 70, 0]), transB=1)
    model = n.model()
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(last, TensorProto.FLOAT, [1, 4]))
    onnx.save(model, tmp_path / "model.onnx")
    check(tmp_path / "model.onnx", "onnx")


def test_unknown_operators_are_listed_without_their_readers(tmp_path):
    text = "g (float[9] x) => (float[?] y) { a = local.First(x)  b = Relu(a)  c = local.Second(x)  y = Add(b, c) }"
    with pytest.raises(bridge.UnsupportedError, match="no standard operator") as refusal:
        check(from_text(tmp_path, text), "ncnn")
    assert [each.operator for each in refusal.value.blockers] == ["First", "Second"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Add(x, missing)", "nothing computes the tensor 'missing'"),
        ("y = Add(x)", "cannot have these 1 inputs"),
        ("y = Relu <slope = 1> (x)", "no attribute slope"),
        ("y = Concat(x, x)", "axis is missing"),
        ("k = Constant <value_ints = [1, 2]> ()  y = Add(x, k)", "do not fit"),
        ("a = Relu(y)  y = Relu(a)", "cycle"),
        ("y = com.microsoft.QLinearAdd(x)", "should have 7 operand"),
        ("y = com.microsoft.Gelu(x, x)", "should have 1 operand"),
        ("y = com.microsoft.QLinearConcat(x, x, x, x, x)", "lacks the attribute axis"),
        ('y = com.microsoft.QGemm <transB = "yes"> (x, x, x, x, x, x)', "transB has the wrong type"),
        ("y = SequenceLength(x)", "operand 0 is missing or of the wrong kind"),
        ("s = SequenceConstruct(x)  k = Constant <value_ints = [0, 0]> ()  y = SequenceAt(s, k)", "no position"),
        ("s = SequenceEmpty()  k = Constant <value_int = 1> ()  y = SequenceInsert(s, x, k)", "no position 1"),
    ],
)
def test_an_invalid_graph_is_named_as_such(tmp_path, body, cause):
    with pytest.raises(bridge.InvalidModelError, match=cause):
        check(from_text(tmp_path, f"g (float[9] x) => (float[9] y) {{ {body} }}"), "onnx")


@pytest.mark.parametrize("kind", ["Relu", "Shape", "Softmax"])
def test_a_sequence_is_no_tensor(tmp_path, kind):
    source = from_text(tmp_path, f"g (float[9] x) => (float[?] y) {{ s = SequenceEmpty()  y = {kind}(s) }}")
    with pytest.raises(bridge.UnsupportedError, match="takes a sequence"):
        check(source, "onnx")


def test_group_normalization_of_opset_18_has_a_factor_for_each_group(tmp_path):
    n = Network(18)
    n.op("GroupNormalization", n.input(2, 6, 5), n.weights(2), n.weights(2), num_groups=2)
    check(n.save(tmp_path), "onnx")


@pytest.mark.parametrize("opset", [18, 21])
@pytest.mark.parametrize("groups", [0, 2, 4, 2**31])
def test_groups_that_do_not_fit(tmp_path, opset, groups):
    n = Network(opset)
    n.op("GroupNormalization", n.input(2, 6, 5), n.weights(3), n.weights(3), num_groups=groups)
    with pytest.raises(bridge.InvalidModelError, match=r"do not make \d+ groups|should have the shape"):
        bridge.to_onnx(n.save(tmp_path), verify=False)


def test_nested_loops_cannot_take_without_end(tmp_path):
    """Each loop grows what it carries, so each level doubles how often the innermost is lowered."""
    text = "w0 = Neg(x)"
    for d in range(1, 31):
        text = f"""w{d} = Loop(n, yes, x)
            <body = b (int64 i{d}, bool go{d}, float[?] v{d}) => (bool on{d}, float[?] o{d}) {{
            on{d} = Identity(go{d})  {text}  o{d} = Concat <axis = 0> (v{d}, w{d - 1}) }}>"""
    source = from_text(tmp_path, f"g (float[2] x) => (float[?] w30) <int64 n = {{1}}, bool yes = {{1}}> {{ {text} }}")
    with pytest.raises(bridge.UnsupportedError, match=r"unfold into more than \d,\d+ nodes"):
        check(source, "onnx")


def test_functions_that_multiply_are_refused_before_they_unfold(tmp_path):
    head = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    text = f"g (float[9] x) => (float[9] y) {{ y = local.f25(x) }} {head} f0 (a) => (b) {{ b = Sin(a) }}"
    text += "".join(f"{head} f{d + 1} (a) => (b) {{ c = local.f{d}(a)  b = local.f{d}(c) }}" for d in range(25))
    start = time.process_time()
    with pytest.raises(bridge.UnsupportedError, match="unfold into more than 1,000,000 nodes"):
        check(from_text(tmp_path, text), "onnx")
    assert time.process_time() - start < 5


@pytest.mark.parametrize("to", ["onnx", "ncnn"])
def test_a_model_can_end_at_an_operator_that_changes_nothing(tmp_path, to):
    n = Network()
    x = n.input(1, 8)
    bent = n.op("Tanh", copy := n.op("Identity", x))
    codes = n.op("Identity", n.op("QuantizeLinear", dropped := n.op("Dropout", bent), 0.25, np.int8(3)))
    n.op("DequantizeLinear", codes, 0.25, np.int8(3))
    ports = check(n.save(tmp_path), to, outputs=[f"{copy},{bent}", dropped, codes]).outputs
    assert [port.name for port in ports] == [copy, bent, dropped, codes]
    assert ports[-1].quantization == (0.25, 3)


def test_external_data_of_a_function_is_beside_the_model(tmp_path, monkeypatch):
    text = """g (float[2] x) => (float[2] y) { y = local.f(x) }
        <domain: "local", opset_import: ["": 21]> f (a) => (b) { k = Constant <value = float {0}> ()  b = Add(a, k) }"""
    model = onnx.load(source := from_text(tmp_path, text))
    model.functions[0].node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.float32([1, 2])))
    onnx.save(model, source, save_as_external_data=True, location="weights", size_threshold=0, convert_attribute=True)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    np.float32([7, 8]).tofile(elsewhere / "weights")
    monkeypatch.chdir(elsewhere)
    (stored,) = bridge.to_onnx(source, verify=False).graph.initializer
    assert onnx.numpy_helper.to_array(stored).tolist() == [1, 2]


def test_external_data_is_read_from_the_models_folder_only(tmp_path):
    n = Network()
    n.op("MatMul", n.input(2, 40), n.weights(40, 40))
    (folder := tmp_path / "inner").mkdir()
    onnx.save(model := n.model(), source := folder / "model.onnx", save_as_external_data=True, location="weights")
    check(source, "ncnn")
    (folder / "weights").rename(tmp_path / "weights")
    with pytest.raises(bridge.InvalidModelError, match="cannot be read"):
        check(source, "ncnn")
    model.graph.initializer[0].external_data[0].value = "../weights"
    source.write_bytes(model.SerializeToString())
    with pytest.raises(bridge.InvalidModelError, match="outside the model's folder"):
        check(source, "ncnn")


def test_damaged_files_are_converted_or_refused(tmp_path):
    n, random = Network(), np.random.default_rng(0)
    y = n.op("Conv", n.op("Pad", n.input(1, 2, 4, 4), [0, 0, 1, 1] * 2), n.weights(2, 2, 1, 1), strides=[2, 2])
    n.op("Softmax", n.op("Reshape", n.op("Transpose", y, perm=[0, 2, 3, 1]), [1, -1]), axis=1)
    whole = np.frombuffer(n.model().SerializeToString(), np.uint8)
    refused = 0
    for attempt in range(400):
        data = whole[: random.integers(3, whole.size) if attempt % 8 == 0 else None].copy()
        data[random.integers(3, data.size + 1) - 1] = random.choice([0, 1, 2, 9, 127, 255, random.integers(256)])
        data.tofile(tmp_path / "model.onnx")
        try:
            bridge.convert(tmp_path / "model.onnx", tmp_path / "out.param", verify=False)
        except bridge.BridgeError:
            refused += 1
    assert 100 < refused < 400


def test_folded_constants_are_what_onnxruntime_computes(tmp_path):
    n = Network()
    folded = [
        n.op(
            "DequantizeLinear", n.op("QuantizeLinear", np.float32([3e9, -1e10, 2.5]), 1.0, np.int8(3)), 1.0, np.int8(3)
        ),
        n.op("ScatterElements", np.float32([1, 2, 3]), [1, 1], np.float32([4, 5]), reduction="mul"),
        n.op("OneHot", [7], 3, np.float32([0, 1])),
        n.op("GatherElements", n.weights(2, 4), np.int64([[3, 0, 1]]), axis=1),
    ]
    n.op("Sum", n.input(1, 3), *folded)
    check(n.save(tmp_path), "onnx")


def test_external_data_is_never_replaced(tmp_path):
    n = Network()
    n.op("MatMul", n.input(2, 40), n.weights(40, 40))
    onnx.save(n.model(), tmp_path / "model.onnx", save_as_external_data=True, location="model.bin")
    with pytest.raises(bridge.UsageError, match="would replace a file of the source"):
        bridge.convert(tmp_path / "model.onnx", tmp_path / "model.param")


@pytest.mark.parametrize(
    "call",
    [
        'DepthToSpace <blocksize = 2, mode = "crd"> (x)',
        'Gelu <approximate = "fast"> (x)',
        'GridSample <padding_mode = "edge"> (x, x)',
        'Resize <nearest_mode = "round"> (x, "", scales)',
    ],
)
def test_an_unknown_word_in_an_attribute_is_not_guessed(tmp_path, call):
    text = f"g (float[1,4,2,2] x, float[4] scales) => (float[?,?,?,?] y) {{ y = {call} }}"
    with pytest.raises(bridge.InvalidModelError, match="and not one of"):
        bridge.to_onnx(from_text(tmp_path, text), verify=False)
