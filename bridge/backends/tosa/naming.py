"""Gives every tensor a name of its own: the source's where it has one, else one that tells where it came from."""

from bridge.backends.tosa.lowering import Lowering
from bridge.hub.marks import mark_of
from bridge.hub.names import Names, readable_name, storable_name
from bridge.hub.tensors import Port
from bridge.hub.values import origin_of
from bridge.tosa.graph import DType, Graph, Tensor


def name_tensors(e: Lowering, graph: Graph, outputs: dict[Tensor, Port]) -> None:
    """The interface comes first and the source's tensors next, since the first to ask for a name keeps it."""
    names, named = Names(clean=storable_name), set()

    def name(tensor: Tensor, wanted: str) -> None:
        if tensor not in named:
            tensor.name = names.claim(wanted)
            named.add(tensor)

    for tensor in graph.main.inputs:
        name(tensor, tensor.name)
    for tensor, port in outputs.items():
        name(tensor, port.name)
    for tensor in graph.variables.values():
        name(tensor, tensor.name)
    live = {tensor for op in graph.main.operators for tensor in op.outputs}
    for value, tensor in e.tensors.items():
        if tensor in live and mark_of(value) is not None:
            name(tensor, readable_name(value))
    for block in graph.main.walk():
        for tensor in block.inputs:
            name(tensor, f"{block.name}/input")
        for op in block.operators:
            node = e.findings.sources.get(op)
            stem = origin_of(node).name if node else str(op.attributes.get("name", block.name))
            for tensor in op.outputs:
                name(tensor, f"{stem}/{op.kind.lower()}")
            for tensor in op.inputs:
                name(tensor, tensor.name or ("shape" if tensor.dtype is DType.SHAPE else "constant"))
        for tensor in block.outputs:
            name(tensor, tensor.name or "constant")
