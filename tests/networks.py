"""Tiny ONNX models, built operator by operator."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Network:
    """Tensors are names. An array is a constant, a float is a float32 one, and a list is an int64 one."""

    def __init__(self, opset=21, seed=0):
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.inputs, self.nodes, self.constants, self.functions = [], [], [], []

    def input(self, *shape, dtype=np.float32):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(f"x{len(self.inputs)}", code, shape))
        return self.inputs[-1].name

    def weights(self, *shape, low=-1.0, high=1.0):
        return self.random.uniform(low, high, shape).astype(np.float32)

    def integers(self, *shape, dtype=np.int8):
        return self.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    def tensor(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        dtype = np.float32 if type(operand) is float else np.int64 if type(operand) in (list, int) else None
        self.constants.append(numpy_helper.from_array(np.asarray(operand, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def many(self, kind, count, *operands, **attributes):
        domain, _, kind = kind.rpartition(".")
        name = f"{kind}_{len(self.nodes)}"
        results = [f"{name}:{index}" for index in range(count)]
        self.nodes.append(
            helper.make_node(kind, [*map(self.tensor, operands)], results, name, None, domain, **attributes)
        )
        return results

    def op(self, kind, *operands, **attributes):
        return self.many(kind, 1, *operands, **attributes)[0]

    def qdq(self, x, scale, zero_point=0, dtype=np.int8):
        codes = self.op("QuantizeLinear", x, scale, dtype(zero_point))
        return self.op("DequantizeLinear", codes, scale, dtype(zero_point))

    def model(self, *outputs):
        """Without `outputs`, it returns every result that nothing reads."""
        read = {name for node in self.nodes for name in node.input}
        outputs = outputs or [name for node in self.nodes for name in node.output if name not in read]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        domains = {node.domain for node in self.nodes} - {""}
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        graph = helper.make_graph(self.nodes, "network", self.inputs, results, self.constants)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=self.functions)
        return onnx.shape_inference.infer_shapes(model)

    def save(self, folder, *outputs):
        onnx.save(self.model(*outputs), folder / "network.onnx")
        return folder / "network.onnx"
