"""Loops whose rounds follow from constants, and branches whose conditions do."""

from collections import Counter

import onnx
import pytest

import bridge
from bridge.hub.values import is_static, origin_of
from bridge.passes.unroll import unroll
from tests.harness import check, operators
from tests.passes.harness import after, hub_of, kinds, model_of
from tests.tosa.files import to_flatbuffer
from tests.tosa.graphs import Sketch, const


def counted(rounds, nodes="w = Tanh(v)", result="float[3, 4]"):
    """A Loop over `v`, which starts as `x`. `nodes` make the next value, `w`."""
    return f"""(float[3, 4] x) => ({result} y) <int64 n = {{{rounds}}}, int64[1] zero = {{0}}> {{
        y = Loop(n, "", x) <body = body (int64 i, bool c, float[?, 4] v) => (bool d, float[?, 4] w) {{
            d = Identity(c) {nodes}
        }}>
    }}"""


def while_below(limit, trips='""'):
    """Stacks tanh(x), tanh(tanh(x)), ... while a counter is below `limit`."""
    return f"""(float[4] x) => (float[?, 4] y)
        <int64 start = {{0}}, int64 one = {{1}}, int64 limit = {{{limit}}}, int64 two = {{2}}> {{
        enters = Less(start, limit)
        count, last, rows = Loop({trips}, enters, start, x) <body = body (int64 i, bool c, int64 k, float[4] v)
            => (bool d, int64 m, float[4] w, float[4] row) {{
            m = Add(k, one) d = Less(m, limit) w = Tanh(v) row = Identity(w)
        }}>
        y = Neg(rows)
    }}"""


def saved(folder, text):
    onnx.save(model_of(text), folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize("rounds", [-1, 0, 1, 3])
def test_a_trip_count(rounds):
    hub = after(unroll, counted(rounds))
    assert kinds(hub).count("Tanh") == max(rounds, 0) and "Loop" not in kinds(hub)
    assert all(origin_of(node).kind == "Tanh" for node in hub.graph if node.op_type == "Tanh")


@pytest.mark.parametrize(("to", "expected"), [("ncnn", {"TanH": 3}), ("tosa", {"WHILE_LOOP": 1})])
def test_only_a_target_without_loops_gets_equal_rounds_unrolled(tmp_path, to, expected):
    found = operators(check(saved(tmp_path, counted(3)), to))
    assert {kind: found[kind] for kind in expected} == expected


@pytest.mark.parametrize("to", ["ncnn", "tosa"])
@pytest.mark.parametrize(("trips", "rounds"), [('""', 3), ("two", 2)])
def test_a_condition_that_folds_gives_the_stacked_rows_a_size(tmp_path, to, trips, rounds):
    assert check(saved(tmp_path, while_below(3, trips)), to).outputs[0].shape == (rounds, 4)


@pytest.mark.parametrize("to", ["ncnn", "tosa"])
def test_a_tensor_that_grows_by_slices_up_to_the_counter(tmp_path, to):
    nodes = "end = Unsqueeze(i, zero) part = Slice(x, zero, end) w = Concat<axis = 0>(v, part)"
    assert check(saved(tmp_path, counted(4, nodes, "float[?, 4]")), to).outputs[0].shape == (9, 4)


@pytest.mark.parametrize("rounds", [2, 3])
def test_rows_that_are_read_and_written_by_the_counter(rounds):
    nodes = """row = Gather(x, i) new = Sin(row) rows = Unsqueeze(new, zero) one = Unsqueeze(i, zero)
        place = Unsqueeze(one, zero) w = ScatterND(v, place, rows)"""
    found = Counter(kinds(after(unroll, counted(rounds, nodes))))
    assert found["Concat"] == 1 and not found.keys() & {"Gather", "ScatterND"}


def inner_loop(count):
    return f"""w = Loop({count}, "", v) <body = inner (int64 j, bool e, float[?, 4] p) => (bool f, float[?, 4] q) {{
        f = Identity(e) q = Sin(p)
    }}>"""


def test_an_inner_loop_and_a_branch_that_depend_on_the_counter():
    assert Counter(kinds(after(unroll, counted(4, inner_loop("i")))))["Sin"] == 0 + 1 + 2 + 3
    nodes = """later = Cast<to = 9>(i) w = If(later) <
        then_branch = a () => (float[?, 4] s) { s = Sin(v) }, else_branch = b () => (float[?, 4] t) { t = Cos(v) }>"""
    assert kinds(after(unroll, counted(3, nodes))) == ["Cos", "Sin", "Sin"]


def test_what_depends_on_the_data_stays():
    nodes = "total = ReduceMax<keepdims = 0>(v) size = Abs(total) k = Cast<to = 7>(size) " + inner_loop("k")
    hub = after(unroll, counted(2, nodes))
    assert kinds(hub).count("Loop") == 2 and is_static(hub.graph.outputs[0])


def test_what_the_target_keeps_stays():
    assert kinds(after(unroll, counted(3), keep=lambda node: True)) == ["Loop"]


@pytest.mark.parametrize("text", [counted(2**40), counted(2000, inner_loop("n"))], ids=["long", "nested"])
def test_too_many_rounds_are_refused_before_they_are_copied(tmp_path, text):
    with pytest.raises(bridge.UnsupportedError, match=r"Loop at 'y': it would unroll into more than"):
        bridge.convert(saved(tmp_path, text), tmp_path, to="ncnn", verify=False)


def test_a_loop_past_the_limit_stays_for_a_target_that_has_loops(monkeypatch):
    monkeypatch.setattr("bridge.passes.unroll.copying.MAX_ROUNDS", 5)
    for limit, loops in ((5, 0), (6, 1)):
        hub = hub_of(while_below(limit))
        unroll(hub, keep=lambda node: False)
        assert kinds(hub).count("Loop") == loops


def test_a_while_loop_of_tosa_with_a_constant_count_reaches_ncnn(tmp_path):
    condition, body, s = Sketch(), Sketch(), Sketch()
    count, _ = condition.input("int32"), condition.input("fp32", 4)
    going = condition.op("GREATER", const(3, "int32"), count, to="bool")
    count, value = body.input("int32"), body.input("fp32", 4)
    blocks = {
        "cond_graph": condition.block(going, name="condition"),
        "body_graph": body.block(body.op("ADD", count, const(1, "int32")), body.op("SIGMOID", value), name="body"),
    }
    last = s.many("WHILE_LOOP", [const(0, "int32"), s.input("fp32", 4)], ["int32", "fp32"], **blocks)[1]
    (tmp_path / "model.tosa").write_bytes(to_flatbuffer(s.graph(last)))
    assert operators(check(tmp_path / "model.tosa", "ncnn")) == {"Sigmoid": 3}
