"""Prints a TOSA graph as MLIR text. The same graph always gives the same bytes.

The form is the generic one: the operators' own syntax changes between LLVM releases, and this does not.
"""

import binascii
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np

from bridge.mlir.spelling import ENUM_NAMES, NEAREST, TENSOR_NAME, TYPE_NAMES
from bridge.tosa import packing
from bridge.tosa.graph import Block, DType, Graph, Operator, Tensor
from bridge.tosa.operators import OPERATORS

_LONGEST_LIST = 16  # larger constants are printed in hex
_CHUNK = 2**20  # elements
_NEEDS_ESCAPE = re.compile(rb'[^ -~]|["\\]')


def write_mlir(graph: Graph, file: BinaryIO) -> None:
    """Stream a valid graph to a binary file. Integers are signless, and the function is called `main`."""
    printer = _Printer(file)
    printer.write('"builtin.module"() ({\n')
    for name, variable in graph.variables.items():
        printer.variable(name, variable)
    printer.function(graph.main)
    printer.write("}) : () -> ()\n")


class _Printer:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.numbers = itertools.count()

    def write(self, text: str) -> None:
        self.file.write(text.encode("ascii"))

    def variable(self, name: str, variable: Tensor) -> None:
        self.write('  "tosa.variable"() <{')
        if variable.data is not None:
            self.write("initial_value = ")
            self.dense(variable.data, variable.dtype)
            self.write(", ")
        self.write(f"sym_name = {_string(name)}, type = {TYPE_NAMES[variable.dtype]}, var_shape = ")
        self.dense(np.array(variable.shape, np.int64), DType.SHAPE)
        self.write("}> : () -> ()\n")

    def function(self, main: Block) -> None:
        arguments, results = (
            ", ".join(f"{{{TENSOR_NAME} = {_string(tensor.name)}}}" for tensor in tensors)
            for tensors in (main.inputs, main.outputs)
        )
        self.write(
            f'  "func.func"() <{{arg_attrs = [{arguments}], function_type = {_signature(main.inputs, main.outputs)}, '
            f'res_attrs = [{results}], sym_name = "main"}}> ('
        )
        self.region(main, "  ", "func.return")
        self.write(") : () -> ()\n")

    def region(self, block: Block, indent: str, terminator: str) -> None:
        """Each region has its own constants, since TOSA 1.0 lets it read nothing from outside."""
        names = {tensor: self.new_name() for tensor in block.inputs}
        self.write("{\n")
        if names:
            self.write(f"{indent}^bb0({', '.join(f'{name}: {_type(tensor)}' for tensor, name in names.items())}):\n")
        inner = indent + "  "
        for op in block.operators:
            self.operator(op, names, inner)
        operands = self.operands(block.outputs, names, inner)
        self.write(f'{inner}"{terminator}"({operands}) : {_signature(block.outputs, [])}\n{indent}}}')

    def new_name(self) -> str:
        return f"%{next(self.numbers)}"

    def operands(self, tensors: list[Tensor], names: dict[Tensor, str], indent: str) -> str:
        """Their names, once the constants among them are printed."""
        for tensor in tensors:
            if tensor not in names and tensor.data is not None:
                names[tensor] = self.new_name()
                kind = "const_shape" if tensor.dtype is DType.SHAPE else "const"
                self.write(f'{indent}{names[tensor]} = "tosa.{kind}"() <{{values = ')
                self.dense(tensor.data, tensor.dtype)
                self.write(f"}}> : () -> {_type(tensor)}\n")
        return ", ".join(names[tensor] for tensor in tensors)

    def operator(self, op: Operator, names: dict[Tensor, str], indent: str) -> None:
        operands = self.operands(op.inputs, names, indent)
        names.update((tensor, self.new_name()) for tensor in op.outputs)
        results = ", ".join(names[tensor] for tensor in op.outputs)
        self.write(f'{indent}{results}{" = " * bool(results)}"tosa.{op.kind.lower()}"({operands})')
        wires = OPERATORS[op.kind].attributes
        if branches := [op.attributes[name] for name, wire in wires.items() if wire == "block"]:
            for index, branch in enumerate(branches):
                self.write(", " if index else " (")
                self.region(branch, indent, "tosa.yield")
            self.write(")")
        elif wires:
            self.write(f" <{{{', '.join(f'{name} = {_attribute(op, name, wires[name])}' for name in sorted(wires))}}}>")
        self.write(f" : {_signature(op.inputs, op.outputs)} loc({_string(op.name)})\n")

    def dense(self, data: np.ndarray, dtype: DType) -> None:
        self.write("dense<")
        if data.size and _is_splat(data):
            self.write(_number(data.flat[0], dtype))
        elif data.size <= _LONGEST_LIST or dtype is DType.BOOL:  # LLVM releases disagree on the hex form of i1
            self.write(_nested(data, dtype) if data.size else "")
        else:
            self.write('"0x')
            for chunk in _chunks(data):  # int4 takes a whole byte here
                raw = chunk.view(np.uint8) & 15 if dtype is DType.INT4 else packing.pack(chunk, dtype)
                self.file.write(binascii.b2a_hex(raw.data))
            self.write('"')
        self.write(f"> : {_tensor_type(data.shape, dtype)}")


def _chunks(data: np.ndarray) -> Iterable[np.ndarray]:
    """Row-major pieces, so that a transposed view is never copied whole."""
    flat = data.reshape(-1) if data.flags.c_contiguous else data.flat
    return (flat[start : start + _CHUNK] for start in range(0, data.size, _CHUNK))


def _is_splat(data: np.ndarray) -> bool:
    bits = data.view(f"u{data.itemsize}")  # -0.0 is not 0.0, and NaN is NaN
    return all((chunk == bits.flat[0]).all() for chunk in _chunks(bits))


def _nested(data: np.ndarray, dtype: DType) -> str:
    items = (_number(item, dtype) if data.ndim == 1 else _nested(item, dtype) for item in data)
    return f"[{', '.join(items)}]"


def _number(value: Any, dtype: DType) -> str:
    if dtype is DType.BOOL:
        return "true" if value else "false"
    if not dtype.is_float:
        return str(int(value))
    if math.isfinite(value):
        return f"{float(value):.8e}"  # nine digits tell any two float32 apart
    return "0x" + packing.pack(value, dtype).tobytes()[::-1].hex().upper()


def _attribute(op: Operator, name: str, wire: str) -> str:
    value = op.attributes[name]
    if wire in ENUM_NAMES:
        return f"#tosa.{ENUM_NAMES[wire]}<{NEAREST if value == 'NEAREST' else value}>"
    if wire == "[int32]":
        return f"array<{'i32' if name == 'perms' else 'i64'}: {', '.join(str(int(item)) for item in value)}>"
    if wire in ("int32", "element"):
        dtype = DType.INT32 if wire == "int32" else op.inputs[0].dtype
        return f"{_number(value, dtype)} : {TYPE_NAMES[dtype]}"
    if wire == "bool":
        return _number(value, DType.BOOL)
    return TYPE_NAMES[value] if wire == "DType" else _string(value)


def _string(text: str | bytes) -> str:
    raw = text.encode() if isinstance(text, str) else text
    return '"' + _NEEDS_ESCAPE.sub(lambda match: b"\\%02X" % match[0][0], raw).decode() + '"'


def _tensor_type(shape: Sequence[int | None], dtype: DType) -> str:
    return "tensor<" + "".join("?x" if size is None else f"{size}x" for size in shape) + TYPE_NAMES[dtype] + ">"


def _type(tensor: Tensor) -> str:
    if tensor.dtype is DType.SHAPE:
        return f"!tosa.shape<{tensor.shape[0]}>"
    return _tensor_type(tensor.shape, tensor.dtype)


def _signature(inputs: list[Tensor], outputs: list[Tensor]) -> str:
    results = ", ".join(map(_type, outputs))
    return f"({', '.join(map(_type, inputs))}) -> {results if len(outputs) == 1 else f'({results})'}"
