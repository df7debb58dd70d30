"""Changes to the copy of an ONNX model that verification runs. None of them reaches a file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx

from bridge.checking.runtimes.pruning import Step, needed
from bridge.hub.model import Probe

RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
# Where each has its weights, and their zero point.
INTEGER_PRODUCTS = {
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (1, 3)),
    **dict.fromkeys(("QGemm", "QLinearConv", "QLinearMatMul"), (3, 5)),
}
_SHIFTS: dict[int, int] = {onnx.TensorProto.UINT8: 128, onnx.TensorProto.INT8: -128}  # to codes of this type


def end_at(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    steps = [
        Step([name for each in _nodes([node]) for name in each.input], set(node.output) - {""}) for node in graph.node
    ]
    for index in sorted(set(range(len(steps))) - set(needed(steps, names)), reverse=True):
        del graph.node[index]
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)


def fix_seeds(graph: onnx.GraphProto) -> None:
    """By their order, so that two forms of a model draw the same numbers."""
    for index, node in enumerate(node for node in _nodes(graph.node) if node.op_type in RANDOM):
        if all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("seed", float(index + 1)))


def add_stand_ins(graph: onnx.GraphProto, probes: Sequence[Probe]) -> dict[str, str]:
    """Makes the readers of each probe read a new input instead, and returns the names of those."""
    stand_ins = {probe.name: f"{probe.name}\x01given" for probe in probes}
    for node in _nodes(graph.node):
        node.input[:] = [stand_ins.get(name, name) for name in node.input]
    for probe in probes:
        code = onnx.helper.np_dtype_to_tensor_dtype(probe.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(stand_ins[probe.name], code, probe.shape))
    return stand_ins


def match_signs(graph: onnx.GraphProto, types: Mapping[str, np.dtype]) -> None:
    """Gives 8-bit weights the type of the data that they meet. `types` has those that the graph does not state.

    On x86 without VNNI, onnxruntime sums pairs of uint8 x int8 products in 16 bits, and saturates.
    """
    codes = {name: onnx.helper.np_dtype_to_tensor_dtype(dtype) for name, dtype in types.items()}
    codes |= {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info)}
    codes |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    for place, node in reversed(list(enumerate(graph.node))):
        if node.op_type not in INTEGER_PRODUCTS:
            continue
        weight, zero_point = INTEGER_PRODUCTS[node.op_type]
        to = codes.get(node.input[0], 0)
        if {to, codes.get(node.input[weight])} != _SHIFTS.keys():
            continue
        node.input.extend([""] * (zero_point + 1 - len(node.input)))
        for position in (weight, zero_point):
            steps = _shifted(node.input[position], to, f"{place}\x01{position}")
            node.input[position] = steps[-1].output[0]
            for step in reversed(steps):
                graph.node.insert(place, step)


def _shifted(name: str, to: int, stem: str) -> list[onnx.NodeProto]:
    """The nodes that turn codes into those of the other 8-bit type. No name stands for a zero point of 0."""
    shift, wide, total, result = (f"{stem}{part}" for part in "swtr")
    make = onnx.helper.make_node
    steps = [make("Constant", [], [shift], value=onnx.numpy_helper.from_array(np.array(_SHIFTS[to], np.int32)))]
    if name:
        steps += [make("Cast", [name], [wide], to=onnx.TensorProto.INT32), make("Add", [wide, shift], [total])]
    return [*steps, make("Cast", steps[-1].output, [result], to=to)]


def _nodes(outer: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those in their branches and bodies."""
    for node in outer:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes(attribute.g.node)
