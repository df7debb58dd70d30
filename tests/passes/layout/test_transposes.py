"""`choose_layouts` alone: which Transposes go, which must stay, and what the operators between them are told."""

import random

import pytest

from bridge.hub.marks import marked_values, set_mark
from bridge.hub.values import shape_of
from bridge.passes.layout.transposes import choose_layouts
from bridge.passes.runner import Pass, run_passes
from tests.passes.harness import after, hub_of, kinds

LAST, FIRST = "Transpose<perm=[0,2,3,1]>", "Transpose<perm=[0,3,1,2]>"
POOL = "MaxPool<kernel_shape=[1,1]>"  # it needs its channels where they are


def between_pools(middle, constants=""):
    """`middle` makes `b` from the channels-last `a`."""
    return f"""(float[1,4,5,6] x) => (float[?,?,?,?] y) <{constants or "float unused = {0}"}> {{
        p = {POOL}(x)  a = {LAST}(p)  {middle}  q = {FIRST}(b)  y = {POOL}(q) }}"""


def test_the_example_in_the_docstring():
    hub = after(choose_layouts, between_pools("s = Add(a, bias)  b = Relu(s)", "float[4] bias = {1, 2, 3, 4}"))
    assert kinds(hub) == ["MaxPool", "Add", "Relu", "MaxPool"]
    assert shape_of(hub.graph[1].inputs[1]) == (1, 4, 1, 1)


@pytest.mark.parametrize(
    ("middle", "constants"),
    [
        ("b = Concat<axis=-1>(a, a)", ""),
        ("b = Softmax<axis=2>(a)", ""),
        ("b = ReduceMean(a, axes)", "int64[2] axes = {1, 3}"),
        ("b = Pad(a, pads)", "int64[8] pads = {0, 1, 2, 0, 0, 0, 3, 1}"),
        ("b = Slice(a, start, stop, axes)", "int64[1] start = {1}, int64[1] stop = {3}, int64[1] axes = {-1}"),
        ("b = Tile(a, times)", "int64[4] times = {1, 2, 1, 3}"),
        ("b = Gather<axis=3>(a, picks)", "int64[2] picks = {3, 0}"),
        ("b, c = Split<axis=2, num_outputs=2>(a)", ""),
    ],
)
def test_an_operator_that_names_axes_is_told_the_new_ones(middle, constants):
    assert "Transpose" not in kinds(after(choose_layouts, between_pools(middle, constants)))


def test_an_operator_that_needs_its_order_keeps_its_transposes():
    hub = after(choose_layouts, between_pools("b = Reshape(a, shape)", "int64[4] shape = {1, 10, 3, 4}"))
    assert kinds(hub).count("Transpose") == 2


def test_a_transpose_moves_to_where_the_tensor_is_smallest():
    text = (
        f"(float[1,4,5,6] x) => (float[1,5,1,4] y) <int64[1] axes = {{2}}> {{ a = {LAST}(x)  y = ReduceSum(a, axes) }}"
    )
    assert kinds(after(choose_layouts, text)) == ["ReduceSum", "Transpose"]


def test_the_interface_turns_only_when_that_is_allowed():
    text = f"(float[1,5,6,4] x) => (float[1,5,6,4] y) {{ a = {FIRST}(x)  b = {POOL}(a)  y = {LAST}(b) }}"
    assert kinds(after(choose_layouts, text)) == ["Transpose", "MaxPool", "Transpose"]
    hub = after(choose_layouts, text, channels_first_interface=True)
    assert kinds(hub) == ["MaxPool"]
    assert hub.inputs[0].perm == hub.outputs[0].perm == (0, 3, 1, 2)


def test_an_approximate_mark_follows_its_value_into_the_new_order():
    hub = hub_of(between_pools("s = Sin(a)  b = Relu(s)"))
    value, mark = next(pair for pair in marked_values(hub.graph) if pair[1].name == "s")
    set_mark(value, mark.with_bound(relative=0.1))
    run_passes(hub, [Pass.of(choose_layouts)])
    assert {mark.name: mark.perm for _, mark in marked_values(hub.graph)}["s"] == (0, 3, 1, 2)


@pytest.mark.parametrize("seed", range(20))
def test_random_transposes_among_elementwise_operators_never_multiply(seed):
    rng, lines = random.Random(seed), []
    for index in range(1, 12):
        x, other = f"v{index - 1}", f"v{rng.randrange(index)}"
        turn = f"Transpose<perm={rng.sample(range(3), 3)}>({x})"
        choices = [turn, turn, f"Add({x}, {other})", f"Softmax<axis={rng.randrange(3)}>({x})", f"Tanh({x})"]
        lines.append(f"v{index} = {rng.choice(choices)}")
    text = f"(float[3,3,3] v0) => (float[3,3,3] v11) {{ {'  '.join(lines)} }}"
    assert kinds(after(choose_layouts, text)).count("Transpose") <= text.count("Transpose")
