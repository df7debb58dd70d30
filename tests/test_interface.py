"""What a source says about itself is kept, and the names that a conversion reports are those in its files."""

import json

import numpy as np
import onnx
import pytest

import bridge
from bridge.files import open_model
from bridge.frontends.mlir import tosa_graph
from bridge.options import Options
from bridge.tosa import reading
from tests.harness import check
from tests.networks import Network

PROPERTIES = {"names": "{0: 'cat', 1: 'café'}", "stride": "32"}
AXES = ["DATA_BATCH", "DATA_FEATURE", "DATA_FEATURE", "DATA_CHANNEL"]


@pytest.fixture
def documented(tmp_path):
    n = Network()
    n.op("Conv", n.op("Transpose", n.input(1, 5, 6, 3), perm=[0, 3, 1, 2]), n.weights(2, 3, 1, 1))
    model = n.model()
    onnx.helper.set_model_props(model, PROPERTIES)
    model.doc_string, model.domain, model.model_version, model.graph.doc_string = "card", "com.example", 7, "graph"
    model.graph.metadata_props.add(key="trained", value="yes")
    x, y = model.graph.input[0], model.graph.output[0]
    x.doc_string, x.type.denotation, y.doc_string = "RGB", "IMAGE", "scores"
    y.metadata_props.add(key="unit", value="logits")
    for axis, denotation in zip(x.type.tensor_type.shape.dim, AXES, strict=True):
        axis.denotation = denotation
    onnx.save(model, tmp_path / "documented.onnx")
    return tmp_path / "documented.onnx"


@pytest.mark.parametrize("opset", [None, 17])
def test_onnx_keeps_metadata_and_doc_strings(documented, opset):
    old, new = onnx.load(documented), onnx.load(check(documented, "onnx", opset=opset).files[0])
    assert {each.key: each.value for each in new.metadata_props} == PROPERTIES
    assert (new.doc_string, new.domain, new.model_version, new.graph.doc_string) == ("card", "com.example", 7, "graph")
    for field in ("input", "output", "metadata_props"):
        assert getattr(new.graph, field) == getattr(old.graph, field)


def test_the_meanings_of_axes_turn_with_an_image(documented):
    (x,) = bridge.to_onnx(documented, layout="nchw", verify=False).graph.input
    assert [axis.denotation for axis in x.type.tensor_type.shape.dim] == [AXES[axis] for axis in (0, 3, 1, 2)]


def test_the_ncnn_manifest_has_the_metadata(documented):
    manifest = json.loads(check(documented, "ncnn").files[2].read_text())
    assert manifest["metadata"] == PROPERTIES | {"doc_string": "card", "graph_doc_string": "graph"}
    assert manifest["version"] == 1


@pytest.mark.parametrize("to", ["tosa", "mlir"])
def test_a_note_says_where_metadata_has_no_place(documented, to):
    notes = bridge.convert(documented, documented.parent, to=to, verify=False).notes
    assert any("no place for the source's metadata (names, stride, doc_string" in note for note in notes)


def test_metadata_that_is_not_utf_8_is_escaped(documented):
    documented.write_bytes(documented.read_bytes().replace(b"card", b"c\xe4rd").replace(b"cat", b"c\xe4t"))
    model = bridge.to_onnx(documented, verify=False)
    assert model.doc_string == "c\\xe4rd" and "c\\xe4t" in model.metadata_props[0].value


def names_in(conversion):
    path = conversion.files[0]
    if path.suffix == ".param":
        manifest = json.loads(conversion.files[2].read_text())
        return [entry["name"] for entry in manifest["inputs"] + manifest["outputs"]]
    if path.suffix == ".onnx":
        graph = onnx.load(path).graph
        return [value.name for value in (*graph.input, *graph.output)]
    graph = tosa_graph(open_model(path), Options()) if path.suffix == ".mlir" else reading.read(path.read_bytes())
    return [tensor.name for tensor in (*graph.main.inputs, *graph.main.outputs)]


def with_outputs(folder, *outputs):
    """A model of the input `x` with an output for each name."""
    n = Network()
    n.input(1, 4)
    n.inputs[0].name = "x"
    for name, kind in zip([name for name in dict.fromkeys(outputs) if name != "x"], ["Tanh", "Abs"], strict=False):
        n.nodes.append(onnx.helper.make_node(kind, ["x"], [name]))
    model = n.model(*outputs)
    for value in model.graph.output:
        value.type.CopyFrom(n.inputs[0].type)
    onnx.save(model, folder / "named.onnx")
    return folder / "named.onnx"


@pytest.mark.parametrize("to", ["onnx", "ncnn", "tosa", "mlir"])
def test_shared_names_are_reported_as_they_are_written(tmp_path, to):
    conversion = check(with_outputs(tmp_path, "y", "y", "x", "y_1"), to)
    expected = ["x", "y", "y_2", "x" if to == "ncnn" else "x_1", "y_1"]
    assert [port.name for port in conversion.inputs + conversion.outputs] == names_in(conversion) == expected
    assert [port["name"] for port in conversion.to_dict()["outputs"]] == expected[1:]
    assert [each.name for each in conversion.report.legs[1].outputs] == expected[1:]
    changes = [note.partition(",")[0] for note in conversion.notes if " is named " in note]
    assert changes == ["output 1 is named 'y_2'", *["output 2 is named 'x_1'"] * (to != "ncnn")]


@pytest.mark.parametrize("to", ["onnx", "ncnn", "tosa", "mlir"])
def test_only_characters_that_cannot_be_stored_change(tmp_path, to):
    source = with_outputs(tmp_path, "a\0b", 'é "\\\n')
    conversion = bridge.convert(source, tmp_path, to=to, verify=False)
    assert [port.name for port in conversion.outputs] == names_in(conversion)[1:] == ["a_b", 'é "\\\n']
    assert any("output 0 is named 'a_b'" in note for note in conversion.notes)


def test_run_loses_no_output_to_its_name(tmp_path):
    x = np.float32([[-2, -1, 0, 1]])
    results = bridge.run(with_outputs(tmp_path, "/y", "y", "y"), tmp_path / "out.npz", inputs=x)
    assert list(results.samples[0]) == ["/y", "y", "y_1"]
    saved = dict(np.load(tmp_path / "out.npz"))
    assert list(saved) == ["y_2", "y", "y_1"] and sum(" is named " in note for note in results.notes) == 2
    np.testing.assert_allclose(list(saved.values()), [[np.tanh(x)], [abs(x)], [abs(x)]], atol=1e-6)
