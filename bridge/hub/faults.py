"""Says where a fault in bridge arose, as a note on its exception."""

import contextlib
import traceback
from collections.abc import Iterator

import onnx_ir as ir

from bridge.errors import BridgeError
from bridge.hub.values import origin_of


@contextlib.contextmanager
def naming_faults(stage: str) -> Iterator[None]:
    """Adds a note such as "in pass 4, simplify, at the Add of ADD 'sum' (operator 7)"."""
    try:
        yield
    except BridgeError:
        raise
    except Exception as error:
        node = _node_at_fault(error)
        error.add_note(f"in {stage}" + ("" if node is None else f", at the {node.op_type} of {origin_of(node)}"))
        raise


def _node_at_fault(error: Exception) -> ir.Node | None:
    """The innermost variable named `node`. Reading it from the traceback spares each pass a record of its progress."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        node = frame.f_locals.get("node")
        if isinstance(node, ir.Node) and "origin" in node.meta:
            return node
    return None
