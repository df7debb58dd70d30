"""The metadata and doc strings of an ONNX model."""

from dataclasses import replace

import onnx_ir as ir

from bridge.hub.documentation import Documentation, Remarks


def documentation_of(model: ir.Model) -> Documentation:
    graph = model.graph
    tensors = {value.name or "": _of_tensor(value) for value in (*graph.outputs, *graph.inputs)}
    return Documentation(_remarks(model), _remarks(graph), tensors, _text(model.domain) or None, model.model_version)


def _remarks(holder: ir.Model | ir.Graph | ir.Value) -> Remarks:
    return Remarks(_text(holder.doc_string), {_text(key): _text(text) for key, text in holder.metadata_props.items()})


def _of_tensor(value: ir.Value) -> Remarks:
    shape = value.shape or ir.Shape([])
    axes = tuple(_text(shape.get_denotation(axis)) or None for axis in range(len(shape)))
    denotation = _text(value.type.denotation if value.type else None) or None
    return replace(_remarks(value), denotation=denotation, axes=axes)


def _text(text: str | bytes | None) -> str:
    """protobuf hands over a string that is not UTF-8 as bytes, and would not write those."""
    return text.decode(errors="backslashreplace") if isinstance(text, bytes) else text or ""
