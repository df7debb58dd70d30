"""TOSA in, TOSA out: the graph goes through the hub and comes back as it was."""

from collections import Counter

import numpy as np
import pytest

import bridge
from bridge.tosa import reading
from bridge.tosa.graph import DType, Graph
from tests.frontends.tosa.both import assert_close, reference, saved
from tests.frontends.tosa.test_operators import RECIPES, trial
from tests.harness import MODELS, check, operators
from tests.tosa import arm, graphs
from tests.tosa.graphs import Sketch, const


def written(graph, folder):
    return reading.read(bridge.convert(saved(graph, folder), folder / "out.tosa", verify=False).files[0].read_bytes())


def every(graph):
    return [op for op in graph.main.all_operators() if op.kind != "IDENTITY"]


@pytest.mark.parametrize("kind", sorted(RECIPES))
def test_every_operator_and_type_gives_the_same_at_the_extremes(kind, tmp_path):
    t = trial(kind, 0)
    before, after = t.graph(), written(t.graph(), tmp_path)
    for ours, theirs in zip(reference(after, t.values, tmp_path), reference(before, t.values, tmp_path), strict=True):
        assert_close(ours, theirs, 1e-3 if kind == "RESIZE" else 0)


@pytest.mark.parametrize("to", ["tosa", "mlir"])
@pytest.mark.parametrize("build", graphs.RUNNABLE)
def test_arms_tools_accept_it_and_no_operator_is_added(build, to, tmp_path):
    source = saved(build(), tmp_path)
    conversion = check(source, to, input_range=(1, 2), constant=1)
    if to == "tosa":
        added = operators(conversion) - Counter(op.kind for op in every(build()))
        assert added.keys() <= {"IDENTITY"}


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("suffix", [".tosa", ".json", ".mlir"])
def test_a_network_keeps_its_size_and_names_and_is_the_same_bytes_each_time(dtype, suffix, tmp_path):
    source = MODELS / f"digits_{dtype}.tosa"
    first = bridge.convert(source, tmp_path / f"first{suffix}")
    assert first.report.complete
    second = bridge.convert(source, tmp_path / f"second{suffix}", verify=False)
    assert first.files[0].read_bytes() == second.files[0].read_bytes()
    again = bridge.convert(first.files[0], tmp_path / "again.tosa", verify=False)
    assert [port.name for port in (*again.inputs, *again.outputs)] == ["image", "probabilities"]
    before = Counter(op.kind for op in every(reading.read(source.read_bytes())))
    assert operators(again).total() <= before.total()
    assert operators(again)["TRANSPOSE"] <= before["TRANSPOSE"]


def test_nan_modes_and_accumulators_are_kept(tmp_path):
    s = Sketch()
    x, zero = s.input("fp16", 1, 4, 5, 2), const([0], "fp16")
    for mode in ("IGNORE", "PROPAGATE"):
        s.op("MAXIMUM", x, s.input("fp16", 1, 1, 1, 2), nan_mode=mode)
        s.op("MAX_POOL2D", x, **graphs.WINDOW, nan_mode=mode)
        s.op("CLAMP", x, min_val=np.float16(-1), max_val=np.float16(1), nan_mode=mode)
        s.op("ARGMAX", x, to="int32", axis=1, nan_mode=mode)
    for accumulator in (DType.FP16, DType.FP32):
        s.op("AVG_POOL2D", x, zero, zero, **graphs.WINDOW, acc_type=accumulator)
    assert graphs.meaning(written(s.graph(), tmp_path)) == graphs.meaning(s.graph())


def test_a_loop_keeps_its_condition(tmp_path):
    (loop,) = written(graphs.control_flow(), tmp_path).main.operators
    assert len(loop.inputs) == 2
    assert [op.kind for op in loop.attributes["cond_graph"].operators] == ["GREATER"]


def test_custom_is_kept_with_a_note(tmp_path):
    conversion = bridge.convert(saved(graphs.custom(), tmp_path), tmp_path / "out.tosa")
    assert graphs.meaning(reading.read(conversion.files[0].read_bytes())) == graphs.meaning(graphs.custom())
    assert any("could not be run" in note for note in conversion.notes)
    assert not conversion.report.complete


def test_inputs_that_the_source_leaves_undefined_are_no_check(tmp_path):
    s = Sketch()  # RESCALE with a shift of 2 is defined only within 2 of the zero point
    scale, zeros = (const([2**30], "int32"), const([2], "int8")), (const([100], "int8"), const([0], "int32"))
    x = s.input("int8", 20)
    s.op("RESCALE", x, *scale, *zeros, to="int32", **graphs.RESCALING)
    check(saved(s.graph(), tmp_path), "tosa", exact=True)
    s.op("RESCALE", s.op("BITWISE_NOT", x), *scale, *zeros, to="int32", **graphs.RESCALING)
    with pytest.raises(bridge.UncheckedError, match=r"undefined for these inputs.*--input-range"):
        bridge.convert(saved(s.graph(), tmp_path), tmp_path / "out.tosa")


def delay_line():
    """Returns the input of two runs ago. No write depends on the read of its own variable.

    One variable has the name of the input, and the other that of MLIR's function.
    """
    s = Sketch()
    x, newer, older = s.input("int8", 3), s.read("x0", "int8", 3), s.read("main", "int8", 3)
    s.write("main", newer)
    s.write("x0", x)
    y = s.op("CONCAT", older, x, axis=0)
    return Graph(s.block(y), {"x0": const([1, 2, 3], "int8", "x0"), "main": const([4, 5, 6], "int8", "main")})


@pytest.mark.parametrize("to", ["tosa", "mlir"])
def test_the_new_states_are_verified(to, tmp_path):
    report = check(saved(delay_line(), tmp_path), to, exact=True).report
    assert [output.name for output in report.legs[1].outputs][1:] == ["state x0", "state main"]


def test_the_schema_takes_our_json(tmp_path):
    bridge.convert(saved(graphs.rare_types(), tmp_path), tmp_path / "out.json", verify=False)
    arm.tool("flatc", "--binary", arm.folder() / "tosa.fbs", "out.json", cwd=tmp_path)
    inputs = graphs.samples(graphs.rare_types())
    arm.assert_same(
        arm.run_file((tmp_path / "out.tosa").read_bytes(), inputs, tmp_path),
        arm.run(graphs.rare_types(), inputs, tmp_path),
    )
