"""The onnx package is often an opset ahead of onnxruntime. The hub stays at one that runs."""

import functools
import itertools
from collections.abc import Collection
from typing import Any

import onnx

from bridge.errors import UnsupportedError
from bridge.hub.model import OPSET

# These opsets reworded the operator, or let it take more. It still computes the same from what it took before.
_EXTENDED = {
    25: {"Attention"},
    27: {"Range"},
    28: {"BitShift", "Mod", "SpaceToDepth"},
    29: {"GatherND", "Gemm", "ScatterElements", "ScatterND"},
}


def newest_that_runs(wanted: int) -> int:
    return next((opset for opset in range(wanted, OPSET, -1) if _runs(opset)), OPSET)


@functools.cache
def _runs(opset: int) -> bool:
    """onnxruntime has no call that tells. The test graph cannot crash it, so it needs no child process."""
    import onnxruntime

    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception:  # noqa: BLE001 (its errors have no common base)
        return False
    return True


def is_redefined(kind: str, version: int, opset: int) -> bool:
    """Whether the source's `version` of an operator came after the hub's `opset`."""
    return version > opset and onnx.defs.get_schema(kind, version).since_version > opset


def require_older_form(kind: str, attributes: Collection[str], version: int, opset: int) -> None:
    """Refuses a redefined operator unless the hub's opset can express this use of it."""
    if not onnx.defs.has(kind, opset):
        raise too_new(kind, version, opset)
    schemas: list[Any] = [onnx.defs.get_schema(kind, each) for each in range(opset, version + 1)]
    for old, new in itertools.pairwise(schemas):
        if _meaning(old) != _meaning(new) and kind not in _EXTENDED.get(new.since_version, ()):
            raise too_new(kind, version, opset)
    if not set(attributes) <= schemas[0].attributes.keys():
        raise too_new(kind, version, opset)


def _meaning(schema: Any) -> object:
    """All of a definition but its types."""
    defaults = {name: each.default_value.SerializeToString() for name, each in schema.attributes.items()}
    return (schema.doc or "").split(), defaults, [each.name for each in (*schema.inputs, *schema.outputs)]


def too_new(kind: str, version: int, opset: int) -> UnsupportedError:
    since = onnx.defs.get_schema(kind, version).since_version
    return UnsupportedError(
        f"this {kind} needs opset {since}, and the installed onnxruntime runs up to {opset}; "
        f"upgrade onnxruntime, or export the model with opset {opset}"
    )
