"""The node tests of the onnx package, as models whose parameters are constants."""

import re
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

# ONNX's tests feed every operand at run time, axes, shapes and weights too. Real models hold those as constants, and
# static targets need them so. The first operand stays an input, except in these operators, where the given ones do.
_ALL, _NONE = slice(None), slice(0)
_DATA_OPERANDS = {
    **dict.fromkeys(
        """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Concat Div Einsum Equal Gather GatherElements GatherND
        Greater GreaterOrEqual If Less LessOrEqual MatMul Max Mean Min Mod Mul Or Pow Scatter ScatterElements ScatterND
        Sub Sum Where Xor""".split(),  # noqa: SIM905
        _ALL,
    ),
    "Attention": slice(6),
    "Loop": slice(2, None),
    **dict.fromkeys(
        ["BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow", "MelWeightMatrix", "Range"], _NONE
    ),
}


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: list
    expected: list
    rtol: float
    atol: float


def load():
    """From their generators, which are seeded: not every release of onnx ships the generated files."""
    with warnings.catch_warnings(action="ignore"):  # some divide by zero on purpose
        tests = {test.name: test for test in collect_testcases(None)}
    return [_case(test, tests.get(re.sub("_expanded.*", "", name), test)) for name, test in sorted(tests.items())]


def _case(test, unexpanded):
    """An expanded test spells an operator as its function body, and has the inputs of the `unexpanded` one."""
    inputs, expected = test.data_sets[0]
    model = onnx.ModelProto()
    model.CopyFrom(test.model)
    parameters = _parameters(unexpanded.model.graph)
    fed = []
    for value, data in zip(test.model.graph.input, map(_as_array, inputs), strict=True):
        if value.name in parameters and isinstance(data, np.ndarray):
            model.graph.initializer.append(numpy_helper.from_array(data, value.name))
            model.graph.input.remove(value)
        else:
            fed.append(data)
    if model.graph.node[-1].op_type == "LayerNormalization" and test is unexpanded:
        # Its statistics are for training, and would leave the operator untested in the targets that refuse them.
        del model.graph.node[-1].output[1:], model.graph.output[1:]
        expected = expected[:1]
    model.ir_version = max(model.ir_version, 4)  # before that, an initializer had to be an input too
    return Case(test.name.removeprefix("test_"), model, fed, [*map(_as_array, expected)], test.rtol, test.atol)


def _parameters(graph):
    node = graph.node[-1]
    return set(node.input) - set(node.input[_DATA_OPERANDS.get(node.op_type, slice(1))])


def _as_array(data):
    """Sequences and optionals stay as they are."""
    if isinstance(data, onnx.TensorProto):
        return numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic) else data
