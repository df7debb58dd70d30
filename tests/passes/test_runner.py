"""A fault names its pass, the hub is validated after each, and it can be read after each."""

import dataclasses

import numpy as np
import pytest
from click.testing import CliRunner

import bridge
from bridge.cli import main
from bridge.formats import TARGETS
from bridge.hub.editing import rewrite
from bridge.hub.marks import marked_values, set_mark
from bridge.hub.printing import hub_text
from bridge.hub.validate import InvalidHub
from bridge.hub.values import retype
from bridge.passes.runner import Pass, run_passes
from tests.harness import MODELS
from tests.networks import Network
from tests.passes.harness import hub_of

TEXT = "(float[2,3] x) => (float[2,3] y) <float c = {2}> { a = Sin(x)  b = Mul(a, c)  y = Cos(b) }"


def divide_by_zero(hub):
    rewrite(hub.graph, {"Softmax": [lambda b, node: 1 // 0]})


def test_a_fault_names_its_pass_and_its_node(tmp_path, monkeypatch):
    faulty = dataclasses.replace(TARGETS["onnx"], pipeline=lambda hub, options: [Pass.of(divide_by_zero)])
    monkeypatch.setitem(TARGETS, "onnx", faulty)
    arguments = ["convert", str(MODELS / "digits_float32.tflite"), "-o", str(tmp_path / "m.onnx")]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 4
    assert "a fault in bridge in pass 1, divide_by_zero, at the Softmax of SOFTMAX '" in result.output
    assert list(tmp_path.iterdir()) == []


def misorder(hub):
    hub.graph.append(hub.graph[0])


def misshape(hub):
    retype(hub.graph[0].outputs[0], np.float32, (3, 2))


def mistype(hub):
    retype(hub.graph[0].outputs[0], np.int32, (2, 3))


def drop_an_output(hub):
    hub.graph.outputs.clear()


def drop_the_marks(hub):
    for value, _ in marked_values(hub.graph):
        set_mark(value, None)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (misorder, "read before it is computed"),
        (misshape, r"said to be float32 \[3, 2\]"),
        (mistype, "said to be int32"),
        (drop_an_output, "interface"),
        (drop_the_marks, "approximate mark of 'a' is lost"),
    ],
)
def test_the_hub_is_validated_after_each_pass(damage, message):
    hub = hub_of(TEXT)
    value, mark = marked_values(hub.graph)[0]
    set_mark(value, mark.with_bound(steps=1))
    with pytest.raises(InvalidHub, match=message) as caught:
        run_passes(hub, [Pass.of(damage)])
    assert damage.__name__ in caught.value.__notes__[0]


def test_the_text_has_the_names_of_the_source():
    line = hub_text(hub_of(TEXT)).splitlines()[2]
    assert line.startswith("""\"b\": float32[2, 3] = Mul("a", float32(2.0))  # from Mul 'b'""")


def test_a_name_stays_on_its_line(tmp_path):
    n = Network()
    n.op("Relu", n.op("Neg", n.input(2)))
    n.nodes[0].name = n.nodes[0].output[0] = n.nodes[1].input[0] = "a\nb\x1b[31m\u2028"
    bridge.convert(n.save(tmp_path), tmp_path / "m.onnx", verify=False, dump_passes=tmp_path / "passes")
    lines = (tmp_path / "passes" / "00-source.hub.txt").read_text("utf-8").splitlines()
    assert len(lines) == 5 and all(line.isprintable() for line in lines)


def test_a_dump_replaces_the_older_one_and_nothing_else(tmp_path):
    folder = tmp_path / "passes"
    bridge.convert(MODELS / "digits_int8.tosa", tmp_path, to="ncnn", verify=False, dump_passes=folder)
    assert "bridge.Rescale(" in (folder / "00-source.hub.txt").read_text("utf-8")
    (to_float,) = folder.glob("*-to_float.hub.txt")
    assert "Rescale(" not in to_float.read_text("utf-8")
    (folder / "99-notes.hub.txt").write_text("mine")
    bridge.convert(MODELS / "digits_int8.tosa", tmp_path, to="onnx", verify=False, dump_passes=folder)
    assert not to_float.exists() and (folder / "99-notes.hub.txt").read_text() == "mine"


def test_a_refused_model_leaves_its_dump(tmp_path):
    n = Network()
    n.op("NonZero", n.input(4))
    with pytest.raises(bridge.UnsupportedError):
        bridge.convert(n.save(tmp_path), tmp_path, to="ncnn", dump_passes=tmp_path / "passes")
    assert "NonZero(" in max((tmp_path / "passes").iterdir()).read_text("utf-8")


def test_a_folder_that_cannot_be_made_is_a_usage_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(bridge.UsageError, match="--dump-passes cannot write"):
        bridge.convert(MODELS / "digits_int8.tosa", tmp_path, to="onnx", dump_passes=tmp_path / "file")
