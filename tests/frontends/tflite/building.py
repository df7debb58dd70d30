"""Builds tiny TFLite models with LiteRT's own schema classes, so that they owe nothing to bridge's reader."""

from typing import NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
Activation = schema.ActivationFunctionType
QUANTIZED = ("int8", "uint8", "int16")

_FIRST_VERSIONS = {"BROADCAST_TO": 2}
_PACKED = {"int4": 4, "uint4": 4, "int2": 2}


class Tensor(NamedTuple):
    index: int
    dtype: str
    q: tuple | None  # scale, zero point and, for lists of them, the axis


def options(table, **fields):
    """`options("Conv2D", strideW=1)` is a Conv2DOptionsT."""
    found = getattr(schema, f"{table}OptionsT")()
    for name, value in fields.items():
        assert hasattr(found, name), name
        setattr(found, name, value)
    return found


def activation(table, kind="NONE", **fields):
    return options(table, fusedActivationFunction=getattr(Activation, kind), **fields)


class Graph:
    """A subgraph. Unless `outputs` is set, they are the results that nothing reads."""

    def __init__(self, seed=0, main=None):
        self.rng = main.rng if main else np.random.default_rng(seed)
        self.model = main.model if main else schema.ModelT()
        self.graphs = main.graphs if main else []
        if main is None:
            self.model.version, self.model.buffers = 3, [schema.BufferT()]
            self.model.operatorCodes, self.model.subgraphs, self.model.signatureDefs = [], [], []
        self.index, self.table, self.outputs = len(self.graphs), schema.SubGraphT(), None
        self.table.tensors, self.table.inputs, self.table.operators = [], [], []
        self.graphs.append(self)
        self.model.subgraphs.append(self.table)

    def tensor(self, shape, dtype="float32", q=None, name=None, data=None, variable=False):
        table = schema.TensorT()
        table.name = f"t{len(self.table.tensors)}" if name is None else name
        table.type, table.isVariable = getattr(schema.TensorType, dtype.upper()), variable
        table.shape = [1 if size is None else size for size in shape]
        if None in shape:
            table.shapeSignature = [-1 if size is None else size for size in shape]
        if q is not None:
            table.quantization = parameters = schema.QuantizationParametersT()
            parameters.scale = np.atleast_1d(q[0]).astype(np.float32)
            parameters.zeroPoint = np.broadcast_to(q[1], parameters.scale.shape).astype(np.int64)
            parameters.quantizedDimension = q[2] if q[2:] else 0
        if data is not None:
            table.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT())
            self.model.buffers[-1].data = np.frombuffer(data, np.uint8)
        self.table.tensors.append(table)
        return Tensor(len(self.table.tensors) - 1, dtype, q)

    def scale(self, dtype, reach=4.0):
        """Parameters whose range is about plus and minus `reach`; None for a type that is not quantized."""
        if dtype not in QUANTIZED:
            return None
        scale = np.float32(reach * self.rng.uniform(0.8, 1.25) / (2**15 if dtype == "int16" else 128))
        return scale, 0 if dtype == "int16" else int(self.rng.integers(-40, 40)) + 128 * (dtype == "uint8")

    def input(self, shape, dtype="float32", q=..., name=None):
        tensor = self.tensor(shape, dtype, self.scale(dtype) if q is ... else q, name)
        self.table.inputs.append(tensor.index)
        return tensor

    def constant(self, values, dtype="int32", q=None):
        if bits := _PACKED.get(dtype):
            flat = np.ravel(values) % 2**bits
            groups = np.pad(flat, (0, -flat.size % (8 // bits))).reshape(-1, 8 // bits)
            data = (groups << np.arange(0, 8, bits)).sum(1).astype(np.uint8)
        else:
            data = np.asarray(values, dtype)
        return self.tensor(np.shape(values), dtype, q, data=data.tobytes())

    def weights(self, shape, dtype="float32", axis=None, reach=0.5):
        """Random ones. Signed codes are symmetric, with a scale for each index along `axis` if that is given."""
        if dtype.startswith("float"):
            return self.constant(self.rng.uniform(-reach, reach, shape), dtype)
        if dtype == "uint8":
            return self.constant(self.rng.integers(0, 256, shape), dtype, self.scale(dtype, reach))
        top = {"int4": 7, "int8": 127, "int16": 32767}[dtype]
        scale = np.float32(reach / top * self.rng.uniform(0.5, 1.5, () if axis is None else shape[axis]))
        return self.constant(self.rng.integers(-top, top + 1, shape), dtype, (scale, 0, axis or 0))

    def bias(self, x, w, count, dtype=None):
        if x.q is None:
            return self.weights([count])
        unit = x.q[0] * w.q[0]
        dtype = dtype or ("int64" if x.dtype == "int16" else "int32")
        return self.constant(np.rint(self.rng.uniform(-1, 1, count) / unit), dtype, (unit, 0))

    def op(self, kind, inputs, table=None, *, dtype=None, q=..., shape=(), outputs=None, custom=None, **fields):
        """The result is like the first input unless told otherwise. Lists and numbers become int32 constants."""
        inputs = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs]
        if outputs is None:
            dtype = dtype or inputs[0].dtype
            outputs = [self.tensor(shape, dtype, (inputs[0].q if dtype in QUANTIZED else None) if q is ... else q)]
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, "CUSTOM" if custom is not None else kind)
        code.deprecatedBuiltinCode, code.version = min(code.builtinCode, 127), _FIRST_VERSIONS.get(kind, 1)
        if custom is not None:
            code.customCode, operator.customOptions = kind, list(custom)
        operator.opcodeIndex = len(self.model.operatorCodes)
        operator.inputs, operator.outputs = [-1 if x is None else x.index for x in inputs], [y.index for y in outputs]
        if table is not None and hasattr(schema.BuiltinOptions, name := type(table).__name__[:-1]):
            operator.builtinOptions, operator.builtinOptionsType = table, getattr(schema.BuiltinOptions, name)
        elif table is not None:
            operator.builtinOptions2, operator.builtinOptions2Type = table, getattr(schema.BuiltinOptions2, name)
        vars(operator).update(fields)
        self.model.operatorCodes.append(code)
        self.table.operators.append(operator)
        return outputs[0] if len(outputs) == 1 else outputs

    def rescaled(self, kind, inputs, table=None, reach=4.0, **fields):
        """An operator whose result, if quantized, has a scale of its own."""
        dtype = fields.setdefault("dtype", inputs[0].dtype)
        return self.op(kind, inputs, table, q=self.scale(dtype, reach), **fields)

    def signature(self, key, inputs, outputs):
        def listed(tensors):
            entries = [schema.TensorMapT() for _ in tensors]
            for entry, (name, tensor) in zip(entries, tensors.items(), strict=True):
                entry.name, entry.tensorIndex = name, tensor.index
            return entries

        table = schema.SignatureDefT()
        table.signatureKey, table.subgraphIndex = key, self.index
        table.inputs, table.outputs = listed(inputs), listed(outputs)
        self.model.signatureDefs.append(table)

    def pack(self):
        for graph in self.graphs:
            operators = graph.table.operators
            read = {index for operator in operators for index in operator.inputs}
            unread = [index for operator in operators for index in operator.outputs if index not in read]
            graph.table.outputs = unread if graph.outputs is None else [tensor.index for tensor in graph.outputs]
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, folder):
        path = folder / "model.tflite"
        path.write_bytes(self.pack())
        return path
