"""The hub as text for people, one line for each node. Values have the source's names where they still hold them."""

import dataclasses
import json
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from bridge.hub.marks import mark_of
from bridge.hub.model import Hub
from bridge.hub.names import Names, readable_name
from bridge.hub.semantics import hints_of, semantics_of
from bridge.hub.shapes import show
from bridge.hub.values import (
    attributes_of,
    data_of,
    dims_of,
    dtype_of,
    has_known_dims,
    is_symbolic_constant,
    noted_entries,
    origin_of,
    shape_of,
)

_MOST_ELEMENTS_SHOWN = 8


def hub_text(hub: Hub) -> str:
    printer = _Printer()
    states = [state.port for state in hub.states]
    lines = [
        f"input {printer.define(value, port.name)}  # {port}"
        for value, port in zip(hub.graph.inputs, [*hub.inputs, *states], strict=True)
    ]
    lines += printer.nodes(hub.graph)
    lines += [
        f"output {printer.operand(value)}  # {port}"
        for value, port in zip(hub.graph.outputs, [*hub.outputs, *states], strict=True)
    ]
    return "\n".join(lines) + "\n"


class _Printer:
    def __init__(self) -> None:
        self._names = Names()
        self._defined: dict[ir.Value, str] = {}

    def define(self, value: ir.Value, name: str) -> str:
        self._defined[value] = _quoted(self._names.claim(name))
        shape = dims_of(value) if has_known_dims(value) else shape_of(value)
        return f"{self._defined[value]}: {dtype_of(value)}{show(shape)}"

    def operand(self, value: ir.Value | None) -> str:
        if value is None:
            return "none"
        if (data := data_of(value)) is not None:
            return _array(data, value.name)
        if is_symbolic_constant(value):
            return f"{dtype_of(value)}({np.asarray(noted_entries(value)).tolist()})"
        return self._defined.get(value, "undefined")

    def nodes(self, graph: ir.Graph) -> Iterator[str]:
        for node in graph:
            attributes = attributes_of(node)
            bodies = {name: each for name, each in attributes.items() if isinstance(each, ir.Graph)}
            arguments = [self.operand(value) for value in node.inputs]
            arguments += [f"{name}={_attribute(each)}" for name, each in attributes.items() if name not in bodies]
            results = ", ".join(self.define(value, readable_name(value)) for value in node.outputs)
            kind = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
            yield f"{results} = {kind}({', '.join(arguments)})  # {'; '.join(_remarks(node))}"
            for name, body in bodies.items():
                yield from (f"    {line}" for line in self._body(name, body))

    def _body(self, name: str, graph: ir.Graph) -> Iterator[str]:
        yield f"{name}({', '.join(self.define(value, f'{name}/input') for value in graph.inputs)}):"
        yield from (f"    {line}" for line in self.nodes(graph))
        yield f"    return {', '.join(map(self.operand, graph.outputs))}"


def _remarks(node: ir.Node) -> Iterator[str]:
    yield f"from {origin_of(node)}".encode("unicode_escape").decode()
    yield from _stated(semantics_of(node), ignored="tosa")
    yield from _stated(hints_of(node))
    for mark in filter(None, map(mark_of, node.outputs)):
        yield ", ".join([f"mark {mark}", *(_stated(mark.bound) if mark.bound.is_approximate else ())])


def _stated(record: object, ignored: str = "") -> Iterator[str]:
    """The fields of a dataclass that differ from their defaults. An integer kernel stands by its name."""
    assert dataclasses.is_dataclass(record)
    for field in dataclasses.fields(record):
        if (value := getattr(record, field.name)) != field.default and field.name != ignored:
            yield f"{field.name}={getattr(value, 'name', value)!r}"


def _attribute(value: object) -> str:
    if isinstance(value, ir.TensorProtocol):
        return _array(value.numpy(), None)
    return repr(list(value) if isinstance(value, tuple) else value)


def _array(data: np.ndarray, name: str | None) -> str:
    if data.size <= _MOST_ELEMENTS_SHOWN:
        numbers = np.array2string(data, separator=", ", formatter={"all": str}, max_line_width=1000)
        return f"{data.dtype}({' '.join(numbers.split())})"
    return f"{data.dtype}{show(data.shape)}" + (f" {_quoted(name)}" if name else "")


def _quoted(name: str) -> str:
    """On one line, whatever characters a model's names hold."""
    return json.dumps(name, ensure_ascii=not name.isprintable())
