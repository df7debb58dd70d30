import re

import numpy as np
import pytest

from bridge.checking.runtimes.mlir import target_of
from bridge.tosa import reading
from bridge.tosa.graph import DType
from tests.tosa import arm, graphs
from tests.tosa.files import network, to_mlir
from tests.tosa.graphs import Sketch, const


def serialized(graph, cwd):
    """Arm's flatbuffer for our text, which must pass the strict validator with no more than `requirements` names."""
    (cwd / "m.mlir").write_bytes(to_mlir(graph))
    checks = f"--tosa-attach-target={target_of(graph)}", "--tosa-validate=strict-op-spec-alignment"
    arm.tool("tosa-opt", "m.mlir", *checks, cwd=cwd)
    arm.tool("tosa-translate", "--serialize", "--retain-graph-input-output-names", "m.mlir", "-o", "m.tosa", cwd=cwd)
    return (cwd / "m.tosa").read_bytes()


@pytest.mark.parametrize("build", [*graphs.RUNNABLE, network("float32"), network("int8")])
def test_arms_tools_accept_the_text_and_compute_the_same(build, tmp_path):
    graph = build()
    inputs = graphs.samples(graph)
    arm.assert_same(arm.run_file(serialized(graph, tmp_path), inputs, tmp_path), arm.run(graph, inputs, tmp_path))
    assert to_mlir(graph) == to_mlir(build())


def test_custom_keeps_its_operands_and_bytes(tmp_path):
    assert graphs.meaning(reading.read(serialized(graphs.custom(), tmp_path))) == graphs.meaning(graphs.custom())


def bit_patterns(dtype, count):
    rng = np.random.default_rng(count)
    if dtype in (DType.BOOL, DType.INT4, DType.INT48):
        low, high = {DType.BOOL: (0, 2), DType.INT4: (-7, 8), DType.INT48: (-(2**47), 2**47)}[dtype]
        return rng.integers(low, high, count).astype(dtype.numpy)
    return np.frombuffer(rng.bytes(count * dtype.numpy.itemsize), dtype.numpy)


def constants(dtype):
    """A graph that returns a short list, a transposed view, a splat, a scalar, and the floats that lists get wrong."""
    short, long = bit_patterns(dtype, 12), bit_patterns(dtype, 120)
    arrays = [short.reshape(2, 3, 2), long.reshape(8, 15).T, np.full((9, 9), short[0]), short[1].reshape(())]
    if dtype.is_float:
        arrays += [np.array(values).astype(dtype.numpy) for values in ([0.0, -0.0], [-np.inf, np.nan])]
    tensors = [const(np.zeros(array.shape), dtype, f"c{index}") for index, array in enumerate(arrays)]
    for tensor, array in zip(tensors, arrays, strict=True):
        tensor.data = array
    return Sketch().graph(*tensors)


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype not in (DType.SHAPE, DType.INT64)])
def test_constants_keep_every_bit(dtype, tmp_path):
    graph = constants(dtype)
    for got, wanted in zip(reading.read(serialized(graph, tmp_path)).main.outputs, graph.main.outputs, strict=True):
        numbers = wanted.data == wanted.data  # Arm's serializer gives every NaN the same bits
        assert got.data[numbers].tobytes() == wanted.data[numbers].tobytes()
        assert np.array_equal(got.data == got.data, numbers)


def test_names_stay_text(tmp_path):
    s = Sketch()
    graph = s.graph(s.op("ABS", s.input("fp32", 2)))
    names = ['a"}]> \\22 \n// größe', "%0"]
    graph.main.inputs[0].name, graph.main.outputs[0].name = names
    assert graphs.meaning(reading.read(serialized(graph, tmp_path)))[0] == names


def test_every_operator_is_in_generic_form():
    lines = to_mlir(graphs.control_flow()).decode().splitlines()
    assert all(re.match(r' *(\}|\^bb0|(%.* = )?"\w+\.\w+"\()', line) for line in lines)
