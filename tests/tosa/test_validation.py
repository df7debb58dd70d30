import re

import numpy as np
import pytest

from bridge.errors import InvalidModelError, UnsupportedError, UsageError
from bridge.tosa.fixing import fix_shapes
from bridge.tosa.graph import DType, Tensor
from bridge.tosa.levels import beyond_8k
from bridge.tosa.requirements import requirements
from bridge.tosa.validation import validate
from tests.tosa import arm, graphs
from tests.tosa.graphs import Sketch, const, shape, weights


def first(graph, kind):
    return next(op for op in graph.main.all_operators() if op.kind == kind)


@pytest.mark.parametrize(
    ("build", "kind", "change", "rule"),
    [
        (graphs.floats, "ADD", {1: weights("fp32", 2, 2)}, "disagree on axis 1, where only 1 broadcasts"),
        (graphs.floats, "ADD", {1: weights("fp32", 3)}, "should have the same rank"),
        (graphs.floats, "ADD", {1: weights("fp16", 2, 3)}, "input2 'weights' should be fp32, not fp16"),
        (graphs.floats, "ADD", {1: Tensor("lost", DType.FP32, (2, 3))}, "nothing gives tensor 'lost' a value"),
        (graphs.floats, "ADD", {"axis": 0}, "the attribute axis is unknown"),
        (graphs.floats, "MUL", {2: const([1], "int8")}, "shift 'c' should be from 0 to 0, not 1"),
        (graphs.floats, "CLAMP", {"max_val": np.float32(0)}, "should be at most max_val 0.0"),
        (graphs.floats, "CLAMP", {"min_val": np.float32("nan")}, "neither NaN"),
        (graphs.floats, "ARGMAX", {"axis": 2}, "axis 2 is not one of 'x0' [2, 3]"),
        (graphs.floats, "ARGMAX", {"nan_mode": "SKIP"}, "should be PROPAGATE or IGNORE, not 'SKIP'"),
        (graphs.floats, "REDUCE_SUM", {"axis": 0}, "should have the shape [1, 3], not [2, 1]"),
        (graphs.integers, "TABLE", {1: weights("int8", 255)}, "should have 256 values, not 255"),
        (graphs.integers, "RESCALE", {2: const([1, 9, 9], "int8")}, "should be from 2 to 62, not 1"),
        (graphs.integers, "RESCALE", {1: const([1, -1, 1], "int32")}, "multiplier 'c' should be from 0"),
        (graphs.integers, "RESCALE", {4: const([1], "int16")}, "output_zp 'c' should be 0 for int16"),
        (graphs.integers, "RESCALE", {"per_channel": False}, "should have the shape [1], not [3]"),
        (graphs.integers, "RESCALE", {"scale32": False}, "DOUBLE_ROUND needs scale32"),
        (graphs.integers, "RESCALE", {"output_unsigned": True}, "cannot both be unsigned"),
        (graphs.layout, "PAD", {1: shape(0, 0, -1, 4, 0, 1)}, "has a value below 0"),
        (graphs.layout, "PAD", {1: const([0] * 6, "int32")}, "padding 'c' should be a shape"),
        (graphs.layout, "SLICE", {1: shape(0, 4, 0)}, "leave 'x0' [1, 4, 2]"),
        (graphs.layout, "RESHAPE", {1: shape(2)}, "do not fill [2]"),
        (graphs.layout, "TRANSPOSE", {"perms": (0, 0, 1)}, "should name each axis once"),
        (graphs.layers, "CONV2D", {"stride": (1, 3)}, "stride 3 does not divide the 4 positions"),
        (graphs.layers, "CONV2D", {"dilation": (9, 1)}, "the kernel, of extent 10, is larger"),
        (graphs.layers, "CONV2D", {"acc_type": DType.FP16}, "does not define it for fp32 input"),
        (graphs.layers, "CONV2D", {1: weights("fp32", 3, 2, 2, 5)}, "disagree on the input channels"),
        (graphs.layers, "CONV2D", {2: weights("fp32", 2)}, "should have 1 or 3 values, not 2"),
        (graphs.layers, "CONV2D", {3: const([1])}, "input_zp 'c' should be 0 for fp32"),
        (graphs.layers, "TRANSPOSE_CONV2D", {"out_pad": (-2, 1, 0, 0)}, "crops a whole kernel"),
        (graphs.layers, "MAX_POOL2D", {"pad": (2, 0, 0, 0)}, "should be smaller than the kernel"),
        (graphs.layers, "RESIZE", {1: shape(4096, 2, 4, 2)}, "numerator 4096 is over 2048"),
        (graphs.layers, "RESIZE", {3: shape(4, 1)}, "border 4 should be from -64 to 3"),
        (graphs.layers, "MATMUL", {1: weights("fp32", 1, 5, 3)}, "disagree on the inner dimension"),
        (graphs.layers, "RFFT2D", {0: weights("fp32", 1, 3, 4)}, "should be powers of two"),
        (graphs.control_flow, "COND_IF", {0: const([1, 0], "bool")}, "the condition should be one bool"),
        (graphs.control_flow, "WHILE_LOOP", {1: weights("int32", 3)}, "in input_list does not match"),
        (graphs.variables, "VARIABLE_READ", {"name": "other"}, "the variable 'other' is not declared"),
    ],
)
def test_a_broken_rule_is_named_with_its_operator(build, kind, change, rule):
    graph = build()
    validate(graph)
    op = first(graph, kind)
    for key, value in change.items():
        (op.inputs if isinstance(key, int) else op.attributes)[key] = value
    with pytest.raises(InvalidModelError, match=f"^{kind} '{op.name}': .*{re.escape(rule)}"):
        validate(graph)


def test_a_variable_needs_a_static_shape():
    graph = graphs.variables()
    graph.variables["state"] = Tensor("state", DType.FP32, (None,))
    with pytest.raises(UnsupportedError, match="variable 'state' has a dynamic shape"):
        validate(graph)


def test_types_of_a_later_version_are_unsupported_rather_than_invalid():
    s = Sketch()
    graph = s.graph(s.op("ABS", s.input("int8", 2)))
    with pytest.raises(InvalidModelError, match="does not define it for int8"):
        validate(graph)
    graph.version = "1.1.0 draft"
    with pytest.raises(UnsupportedError, match="ABS with int8 input1"):
        validate(graph)


@pytest.mark.parametrize(
    ("build", "profiles", "extensions"),
    [
        (graphs.floats, "FP", ""),
        (graphs.integers, "INT", "DOUBLEROUND"),
        (graphs.layers, "FP", "FFT"),
        (graphs.control_flow, "INT", "CONTROLFLOW"),
        (graphs.variables, "FP", "VARIABLE"),
        (graphs.rare_types, "FP INT", "BF16 FP8E4M3 FP8E5M2 INT16 INT4"),
    ],
)
def test_requirements(build, profiles, extensions):
    needs = requirements(build())
    assert needs.profiles == tuple(f"PRO-{name}" for name in profiles.split())
    assert needs.extensions == tuple(f"EXT-{name}" for name in extensions.split())


@pytest.mark.parametrize(("dilation", "excess"), [(4096, None), (4097, "a kernel of 8194, over 8192")])
def test_level_8k_counts_a_kernel_times_its_dilation(dilation, excess):
    s, zero = Sketch(), const([0])
    geometry = graphs.UNPADDED | {"dilation": (1, dilation), "acc_type": DType.FP32}
    s.op("CONV2D", s.input("fp32", 1, 1, 5000, 1), weights("fp32", 1, 1, 2, 1), zero, zero, zero, **geometry)
    assert beyond_8k(s.graph()) == (excess and f"CONV2D 't0_0' has {excess}")


def dynamic():
    s = Sketch()
    cut = s.op("SLICE", s.input("int32", None, 4), shape(0, 1), shape(-1, 2))
    return s.graph(s.op("RESHAPE", cut, shape(-1)))


def test_fixed_shapes_reach_every_tensor_and_shape_operand(tmp_path):
    graph, x = dynamic(), np.arange(12, dtype=np.int32).reshape(3, 4)
    validate(graph)
    fix_shapes(graph, [x.shape])
    arm.assert_same(arm.run(graph, [x], tmp_path), [x[:, 1:3].ravel()])


@pytest.mark.parametrize("shapes", [[(3, 5)], [(3,)], [(0, 4)], [(3, 4), (1,)]])
def test_shapes_that_do_not_fit(shapes):
    with pytest.raises(UsageError, match="input shapes"):
        fix_shapes(dynamic(), shapes)
