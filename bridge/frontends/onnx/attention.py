"""Attention stays one operator, unless onnxruntime, which runs the hub, has no kernel for its form."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from bridge.errors import InvalidModelError
from bridge.frontends.onnx.lowering import OPERATORS, Lowering
from bridge.hub.shapes import compatible
from bridge.hub.values import rank_of, shape_of
from bridge.passes.newer_operators.attention import Maybe, express_attention


@OPERATORS.register("Attention")
def _attention(b: Lowering, *operands: Maybe, **attributes: Any) -> Sequence[ir.Value]:
    q, k, v, mask, past_k, past_v, lengths = (*operands, None, None, None, None)[:7]
    assert q is not None and k is not None and v is not None
    if (past_k is None) != (past_v is None) or (past_k is not None and lengths is not None):
        raise InvalidModelError("it takes past_key and past_value together, and neither with nonpad_kv_seqlen")
    if not _suits_onnxruntime(b, q, k, mask, past_k):
        return express_attention(b, b.version, b.result_count, q, k, v, *operands[3:], **attributes)
    # onnxruntime needs the results for the cache, even if nothing reads them.
    return b.checked("Attention", max(b.result_count, 1 if past_k is None else 3), *operands, **attributes)


def _suits_onnxruntime(b: Lowering, q: ir.Value, k: ir.Value, mask: Maybe, past: Maybe) -> bool:
    """onnxruntime's kernel neither pads a mask nor spreads it over the queries."""
    if past is None and b.result_count > 1:
        return False
    if mask is None:
        return True
    if min(rank_of(x) for x in (q, k, mask, past or k)) < 2:
        return False
    counts = [shape_of(x)[-2] for x in (k, past) if x is not None]
    total = None if None in counts else sum(count or 0 for count in counts)
    spreads = shape_of(mask)[-2] == 1 and shape_of(q)[-2] != 1
    return not spreads and compatible(shape_of(mask)[-2:], (shape_of(q)[-2], total))
