"""Hand-built TOSA graphs, which between them use every operator and element type."""

import numpy as np

from bridge.tosa.graph import Block, DType, Graph, Operator, Tensor
from bridge.tosa.shapes import infer_shapes

NAN = {"nan_mode": "PROPAGATE"}
WINDOW = {"kernel": (2, 3), "stride": (2, 1), "pad": (0, 0, 1, 1)}
SLIDING = {"pad": (1, 0, 0, 1), "stride": (1, 2), "dilation": (2, 1), "local_bound": False}
UNPADDED = {"pad": (0,) * 4, "stride": (1, 1), "dilation": (1, 1), "local_bound": False}
RESCALING = {
    "scale32": True,
    "rounding_mode": "SINGLE_ROUND",
    "per_channel": False,
    "input_unsigned": False,
    "output_unsigned": False,
}


def const(values, dtype="fp32", name="c"):
    data = np.array(values).astype(DType(dtype).numpy)
    return Tensor(name, DType(dtype), data.shape, data)


def shape(*sizes):
    return const(sizes, "shape")


def noise(dtype, sizes, seed=0):
    """Values that suit every operator: positive floats, and integers that are valid indices, shifts and divisors."""
    rng = np.random.default_rng(seed)
    values = rng.uniform(0.5, 2, sizes) if dtype.is_float else rng.integers(dtype is not DType.BOOL, 3, sizes)
    return np.asarray(values).astype(dtype.numpy)


def weights(dtype, *sizes):
    return const(noise(DType(dtype), sizes, 7), dtype, "weights")


def samples(graph):
    return [noise(tensor.dtype, tensor.shape, seed) for seed, tensor in enumerate(graph.main.inputs)]


class Sketch:
    """One block, built operator by operator."""

    def __init__(self):
        self.inputs, self.operators = [], []

    def input(self, dtype, *sizes):
        self.inputs.append(Tensor(f"x{len(self.inputs)}", DType(dtype), sizes))
        return self.inputs[-1]

    def many(self, kind, inputs, dtypes, **attributes):
        op = Operator(kind, list(inputs), [], attributes)
        for index, (dtype, sizes) in enumerate(zip(dtypes, infer_shapes(op), strict=True)):
            op.outputs.append(Tensor(f"t{len(self.operators)}_{index}", DType(dtype), sizes))
        self.operators.append(op)
        return op.outputs

    def op(self, kind, *inputs, to=None, **attributes):
        return self.many(kind, inputs, [to or inputs[0].dtype], **attributes)[0]

    def read(self, variable, dtype, *sizes):
        value = Tensor(f"t{len(self.operators)}", DType(dtype), sizes)
        self.operators.append(Operator("VARIABLE_READ", [], [value], {"name": variable}))
        return value

    def write(self, variable, value):
        self.many("VARIABLE_WRITE", [value], [], name=variable)

    def block(self, *outputs, name="main"):
        return Block(name, self.inputs, list(outputs), self.operators)

    def graph(self, *outputs):
        """Without `outputs`, it returns every result."""
        return Graph(self.block(*(outputs or [tensor for op in self.operators for tensor in op.outputs])))


def floats():
    s = Sketch()
    x, y = s.input("fp32", 2, 3), s.input("fp32", 1, 3)
    for kind in "ERF SIGMOID TANH ABS CEIL COS EXP FLOOR LOG RECIPROCAL RSQRT SIN IDENTITY".split():  # noqa: SIM905
        s.op(kind, x)
    for kind in ("ADD", "SUB", "POW"):
        s.op(kind, x, y)
    for kind in ("MAXIMUM", "MINIMUM"):
        s.op(kind, x, const([[1.5, -np.inf, np.nan]]), nan_mode="IGNORE")
    s.op("MUL", x, y, const([0], "int8"))
    s.op("CLAMP", x, min_val=np.float32(0.7000001), max_val=np.float32(np.inf), **NAN)
    s.op("REDUCE_SUM", x, axis=1)
    s.op("REDUCE_PRODUCT", x, axis=0)
    s.op("REDUCE_MAX", x, axis=1, **NAN)
    s.op("REDUCE_MIN", x, axis=1, **NAN)
    s.op("ARGMAX", x, to="int32", axis=1, **NAN)
    return s.graph()


def integers():
    s = Sketch()
    x, y, small = s.input("int32", 2, 3), s.input("int32", 2, 1), s.input("int8", 2, 3)
    for kind in ("BITWISE_AND", "BITWISE_OR", "BITWISE_XOR", "INTDIV", "LOGICAL_LEFT_SHIFT", "LOGICAL_RIGHT_SHIFT"):
        s.op(kind, x, y)
    s.op("ARITHMETIC_RIGHT_SHIFT", x, y, round=True)
    s.op("BITWISE_NOT", x)
    s.op("CLZ", x)
    s.op("NEGATE", small, const([-3], "int8"), const([5], "int8"))
    s.op("CLAMP", small, min_val=np.int8(-3), max_val=np.int8(1), **NAN)
    s.op("TABLE", small, const(np.arange(127, -129, -1), "int8"))
    scale = const([2**30, 2**29, 2**30], "int32"), const([25, 26, 27], "int8")
    flags = RESCALING | {"per_channel": True, "rounding_mode": "DOUBLE_ROUND", "input_unsigned": True}
    s.op("RESCALE", small, *scale, const([-128], "int8"), const([0], "int16"), to="int16", **flags)
    return s.graph()


def logic():
    s = Sketch()
    x, y = s.input("int32", 3, 3), s.input("int32", 3, 3)
    first, second, _ = (s.op(kind, x, y, to="bool") for kind in ("EQUAL", "GREATER", "GREATER_EQUAL"))
    for kind in ("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_XOR"):
        s.op(kind, first, const([[1, 0, 1], [0, 0, 1], [1, 1, 0]], "bool"))
    s.op("LOGICAL_NOT", second)
    s.op("SELECT", second, x, y, to="int32")
    s.op("REDUCE_ALL", first, axis=0)
    s.op("REDUCE_ANY", first, axis=1)
    return s.graph()


def layout():
    s = Sketch()
    x, indices = s.input("int8", 1, 4, 2), const([[3, 0]], "int32")
    s.op("CONCAT", x, x, axis=2)
    s.op("PAD", x, shape(0, 0, 1, 2, 0, 1), const([-7], "int8"))
    s.op("RESHAPE", s.op("SLICE", x, shape(0, 1, 1), shape(1, 1, 1)), shape())
    s.op("REVERSE", x, axis=1)
    s.op("TILE", x, shape(2, 1, 3))
    s.op("TRANSPOSE", x, perms=(2, 0, 1))
    s.op("SCATTER", x, indices, s.op("GATHER", x, const([[1, 1]], "int32")))
    return s.graph()


def layers():
    s = Sketch()
    x, zero, accumulate = s.input("fp32", 1, 4, 5, 2), const([0]), {"acc_type": DType.FP32}
    s.op("CONV2D", x, weights("fp32", 3, 2, 2, 2), weights("fp32", 3), zero, zero, **SLIDING, **accumulate)
    s.op("DEPTHWISE_CONV2D", x, weights("fp32", 2, 2, 2, 3), weights("fp32", 6), zero, zero, **SLIDING, **accumulate)
    geometry = {"out_pad": (-1, 0, 1, -1), "stride": (2, 2), "local_bound": True}
    s.op("TRANSPOSE_CONV2D", x, weights("fp32", 3, 2, 3, 2), zero, zero, zero, **geometry, **accumulate)
    geometry = {"pad": (0,) * 6, "stride": (1, 1, 1), "dilation": (1, 1, 1), "local_bound": False}
    volume = s.input("fp32", 1, 2, 2, 3, 1)
    s.op("CONV3D", volume, weights("fp32", 2, 1, 2, 2, 1), zero, zero, zero, **geometry, **accumulate)
    s.op("AVG_POOL2D", x, zero, zero, **WINDOW, **accumulate)
    s.op("MAX_POOL2D", x, **WINDOW, **NAN)
    for mode in ("NEAREST", "BILINEAR"):
        s.op("RESIZE", x, shape(4, 2, 4, 2), shape(-1, -1), shape(1, 1), mode=mode)
    plane = s.input("fp32", 1, 2, 4)
    s.op("MATMUL", plane, weights("fp32", 1, 4, 3), zero, zero)
    s.many("FFT2D", [plane, plane], ["fp32"] * 2, inverse=True, local_bound=False)
    s.many("RFFT2D", [plane], ["fp32"] * 2, local_bound=False)
    return s.graph()


def rare_types():
    s = Sketch()
    x = s.input("fp32", 3)
    for dtype in ("fp16", "bf16", "fp8e4m3", "fp8e5m2"):
        s.op("CAST", s.op("CONCAT", s.op("CAST", x, to=dtype), const([-1.5, 0.25], dtype), axis=0), to="fp32")
    for dtype in ("fp16", "bf16"):
        low, high = const([0.7, 1.3], dtype).data
        s.op("CAST", s.op("CLAMP", s.op("CAST", x, to=dtype), min_val=low, max_val=high, **NAN), to="fp32")
    outputs = [op.outputs[0] for op in s.operators if op.outputs[0].dtype is DType.FP32]
    for source, narrow, wide, bias in (("int8", "int4", "int32", -9), ("int16", "int8", "int48", -(2**40) - 1)):
        operands = const([[[[1, -7, 7]]]], narrow), const([bias], wide), const([0], source), const([0], narrow)
        image = s.input(source, 1, 2, 2, 3)
        outputs.append(s.op("CONV2D", image, *operands, to=wide, acc_type=DType(wide), **UNPADDED))
    return s.graph(*outputs)


def _branch(kind):
    s = Sketch()
    return s.block(s.op(kind, s.input("int32", 2), const([10, 20], "int32")), name="branch")


def control_flow():
    """Three rounds of: add [10, 20] in the first, subtract it in the others."""
    condition, body, s = Sketch(), Sketch(), Sketch()
    count, _ = condition.input("int32"), condition.input("int32", 2)
    going = condition.op("GREATER", const(3, "int32"), count, to="bool")
    count, value = body.input("int32"), body.input("int32", 2)
    first = body.op("EQUAL", count, const(0, "int32"), to="bool")
    value = body.op("COND_IF", first, value, to="int32", then_graph=_branch("ADD"), else_graph=_branch("SUB"))
    blocks = {
        "cond_graph": condition.block(going, name="condition"),
        "body_graph": body.block(body.op("ADD", count, const(1, "int32")), value, name="body"),
    }
    return s.graph(s.many("WHILE_LOOP", [const(0, "int32"), s.input("int32", 2)], ["int32"] * 2, **blocks)[1])


def variables():
    """Gives the state before and after its input is added to it."""
    s = Sketch()
    x, before = s.input("fp32", 2), s.read("state", "fp32", 2)
    s.write("state", s.op("ADD", x, before))
    return Graph(s.block(before, s.read("state", "fp32", 2)), {"state": const([1, -2], name="state")})


def custom():
    s = Sketch()
    outputs = [Tensor("a", DType.INT8, (4,)), Tensor("b", DType.FP32, ())]
    attributes = {"operator_name": "warp", "domain_name": "com.example", "implementation_attrs": bytes(range(256))}
    s.operators.append(Operator("CUSTOM", [s.input("fp32", 2), s.input("int8", 3)], outputs, attributes))
    return s.graph()


RUNNABLE = [floats, integers, logic, layout, layers, rare_types, control_flow, variables]
EXAMPLES = [*RUNNABLE, custom]


def meaning(graph):
    """All that a graph says, but for the names of inner tensors and blocks, in a form that compares."""
    names = [tensor.name for tensor in (*graph.main.inputs, *graph.main.outputs)]
    return names, _block_meaning(graph.main), {name: _content(tensor) for name, tensor in graph.variables.items()}


def _content(tensor):
    return tensor.dtype, tensor.shape, None if tensor.data is None else tensor.data.tobytes()


def _block_meaning(block):
    numbers = {}

    def listed(tensors):
        return [(t.data is None and numbers.setdefault(t, len(numbers)), _content(t)) for t in tensors]

    def attributes(op):
        return {key: _block_meaning(v) if isinstance(v, Block) else v for key, v in op.attributes.items()}

    inputs = listed(block.inputs)
    operators = [(op.kind, listed(op.inputs), listed(op.outputs), attributes(op)) for op in block.operators]
    return inputs, operators, listed(block.outputs)
