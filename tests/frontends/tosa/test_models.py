"""Whole graphs through the pipeline: encodings, control flow, state, dynamic sizes and refusals."""

import numpy as np
import onnx
import pytest

import bridge
from bridge.tosa.fixing import fix_shapes
from bridge.tosa.graph import DType, Graph
from bridge.tosa.writing import to_json
from tests.frontends.tosa.both import agree, assert_close, converted, reference, saved, spread
from tests.harness import MODELS, check, operators
from tests.tosa import graphs, old_files
from tests.tosa.graphs import NAN, Sketch, const, shape


@pytest.mark.parametrize(
    "build", [graphs.layout, graphs.layers, graphs.rare_types, graphs.control_flow, graphs.variables]
)
def test_verification_runs_both_ends(build, tmp_path):
    check(saved(build(), tmp_path), "onnx")


def test_a_quantized_network_is_bit_exact(tmp_path):
    (source := tmp_path / "digits.tosa").write_bytes((MODELS / "digits_int8.tosa").read_bytes())
    assert operators(check(source, "onnx", exact=True))["ConvInteger"]


def test_json_converts_and_the_report_says_how_it_was_run(tmp_path):
    (source := tmp_path / "MODEL.JSON").write_text(to_json(graphs.logic()), "utf-8-sig", newline="\r\n")
    assert any("as bridge read it" in note for note in check(source, "onnx", exact=True).notes)


def test_an_old_file_keeps_its_unsigned_output_and_the_report_names_the_upgrade(tmp_path):
    (source := tmp_path / "old.tosa").write_bytes(old_files.as_binary(old_files.dense_layer()))
    assert any("bridge's own upgrade" in note for note in check(source, "onnx", exact=True).notes)
    assert_close(converted(source)(np.int8([[1, -4]]))[0], np.uint8([[190, 141, 77]]))


def test_an_old_int48_fully_connected_is_verified_in_onnx_and_refused_as_tosa(tmp_path):
    tensors = [
        old_files.tensor("x", "INT16", [1, 2]),
        old_files.tensor("w", "INT8", [3, 2], old_files.raw([[1, 2], [3, 4], [-5, 6]], np.int8)),
        old_files.tensor("b", "INT48", [3], old_files.raw(range(18), np.uint8)),
        old_files.tensor("y", "INT48", [1, 3]),
    ]
    main = old_files.block(tensors, [old_files.op("FULLY_CONNECTED", "x w b", "y", input_zp=0)])
    (source := tmp_path / "old.tosa").write_bytes(old_files.as_binary(main))
    check(source, "onnx", exact=True, layers=True)
    with pytest.raises(bridge.UnsupportedError, match="RESHAPE with int48"):
        bridge.convert(source, tmp_path / "new.tosa")


def test_state_is_an_input_with_a_default_and_an_output(tmp_path):
    run, x = converted(saved(graphs.variables(), tmp_path)), np.float32([10, 20])
    before, _, state = run(x)
    assert before.tolist() == [1, -2]
    assert run(x, state)[1].tolist() == [21, 38]


@pytest.mark.parametrize("rounds", [0, 1, 4])
def test_a_branch_in_a_loop_writes_a_variable(rounds, tmp_path):
    """The state is doubled in each round whose counter is above 1."""
    double, keep, condition, body, s = (Sketch() for _ in range(5))
    state = double.read("state", "fp32", 2)
    double.write("state", double.op("ADD", state, state))
    branches = {
        f"{name}_graph": block.block(block.op("SUB", block.input("int32"), const(1, "int32")), name=name)
        for name, block in (("then", double), ("else", keep))
    }
    count = body.input("int32")
    count = body.op("COND_IF", body.op("GREATER", count, const(1, "int32"), to="bool"), count, to="int32", **branches)
    going = condition.op("GREATER", condition.input("int32"), const(0, "int32"), to="bool")
    blocks = {"cond_graph": condition.block(going, name="condition"), "body_graph": body.block(count, name="body")}
    left = s.op("WHILE_LOOP", s.input("int32"), **blocks)
    graph = Graph(s.block(left, s.read("state", "fp32", 2)), {"state": const([1, -3], name="state")})
    _, seen, carried = converted(saved(graph, tmp_path))(np.array(rounds, np.int32))
    assert seen.tolist() == carried.tolist() == [2 ** max(rounds - 1, 0) * value for value in (1, -3)]


@pytest.mark.parametrize("taken", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "int16", "fp16", "bf16", "fp8e4m3", "bool"])
def test_a_branch_may_return_its_input_or_a_constant(dtype, taken, tmp_path):
    first, second, s = Sketch(), Sketch(), Sketch()
    second.input(dtype, 2)
    branches = {
        "then_graph": first.block(first.input(dtype, 2), name="then"),
        "else_graph": second.block(second.op("IDENTITY", const([1, 0], dtype)), name="else"),
    }
    s.op("COND_IF", s.input("bool", 1, 1), s.input(dtype, 2), to=dtype, **branches)
    agree(s.graph(), [np.full((1, 1), taken), const([0, 1], dtype).data], tmp_path)


def stretchy(dtype):
    """Batch, height and width are dynamic."""
    s, zero, wide = Sketch(), const([3 * (dtype == "int8")], dtype), DType("int32" if dtype == "int8" else "fp32")
    x, bias = s.input(dtype, None, None, None, 2), graphs.weights(wide.value, 1)
    window, accumulate = {"pad": (1, 0, 0, 1), "stride": (1, 1)}, {"acc_type": wide, "local_bound": False, "to": wide}
    operands = x, graphs.weights(dtype, 2, 2, 2, 2), bias, zero, zero
    s.op("CONV2D", *operands, dilation=(1, 1), **window, **accumulate)
    s.op("DEPTHWISE_CONV2D", *operands, dilation=(1, 1), **window, **accumulate)
    s.op("TRANSPOSE_CONV2D", *operands, out_pad=(-1, 0, 1, 2), stride=(2, 3), **accumulate)
    s.op("AVG_POOL2D", x, zero, zero, kernel=(2, 2), acc_type=wide, **window)
    s.op("MAX_POOL2D", x, kernel=(2, 2), **window, **NAN)
    s.op("PAD", x, shape(0, 0, 1, 0, 0, 2, 0, 0), zero)
    s.op("SLICE", x, shape(0, 1, 0, 1), shape(-1, -1, 1, 1))
    s.op("TILE", s.op("REVERSE", x, axis=1), shape(1, 2, 1, 1))
    s.op("CONCAT", x, x, axis=2)
    rows = s.op("RESHAPE", x, shape(1, -1, 2))
    s.op("MATMUL", rows, graphs.weights(dtype, 1, 2, 3), zero, zero, to=wide)
    s.op("SCATTER", rows, const([[2, 0]], "int32"), s.op("GATHER", rows, const([[1, 3]], "int32")))
    if dtype == "fp32":
        s.many("RFFT2D", [rows], [dtype] * 2, local_bound=False)
    return s.graph()


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
def test_dynamic_dimensions_stay_dynamic(dtype, tmp_path):
    run = converted(saved(stretchy(dtype), tmp_path))
    for sizes in ((1, 2, 4, 2), (2, 8, 2, 2)):
        x = spread(np.random.default_rng(0), dtype, *sizes)
        fix_shapes(graph := stretchy(dtype), [sizes])
        for ours, theirs in zip(run(x), reference(graph, [x], tmp_path), strict=True):
            assert_close(ours, theirs, 1e-5)


def test_one_refusal_lists_all_that_blocks_and_nothing_is_written(tmp_path):
    graph, s = graphs.custom(), Sketch()
    image = s.op("RESIZE", s.input("fp32", 1, None, 4, 1), shape(2, 1, 2, 1), shape(0, 0), shape(0, 0), mode="NEAREST")
    image.name, s.inputs[0].name = "resized", "image"
    graph.main.inputs += s.inputs
    graph.main.operators += s.operators
    graph.main.outputs.append(image)
    with pytest.raises(bridge.UnsupportedError) as caught:
        bridge.convert(saved(graph, tmp_path), tmp_path / "out.onnx")
    assert [each[:2] for each in caught.value.blockers] == [("CUSTOM", "a"), ("RESIZE", "resized")]
    assert all(word in str(caught.value) for word in ("'warp'", "com.example", "--input-shape"))
    assert [path.name for path in tmp_path.iterdir()] == ["model.tosa"]


def test_a_zero_point_must_be_a_constant(tmp_path):
    s = Sketch()
    s.op("NEGATE", s.input("int8", 4), s.input("int8", 1), const([0], "int8"))
    with pytest.raises(bridge.UnsupportedError, match=r"NEGATE at 't0_0': its zero point must be constant"):
        bridge.convert(saved(s.graph(), tmp_path), tmp_path / "out.onnx")


def test_the_interface_keeps_its_order_and_names(tmp_path):
    s = Sketch()
    _, x = s.input("int48", 2), s.input("fp32", None, 3)
    graph = s.graph(s.op("TANH", x), s.op("IDENTITY", x))
    names = ["unused", "größe:0", "z/out", "a out"]
    for tensor, name in zip([*graph.main.inputs, *graph.main.outputs], names, strict=True):
        tensor.name = name
    model = onnx.load(bridge.convert(saved(graph, tmp_path), tmp_path / "out.onnx", verify=False).files[0])
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == names
    assert model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.INT64
