"""RotaryEmbedding in simpler operators."""

import onnx_ir as ir

from bridge.errors import InvalidModelError, UnsupportedError
from bridge.hub.builder import END, Builder
from bridge.hub.values import rank_of, shape_of


def express_rotary_embedding(
    b: Builder,
    x: ir.Value,
    cos: ir.Value,
    sin: ir.Value,
    positions: ir.Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> ir.Value:
    """Rotates pairs of each head's first features: neighbours if `interleaved`, else one from each half.

    `x` is [batch, heads, sequence, features], or packed as [batch, sequence, heads * features].
    """
    if rank_of(x) not in (3, 4):
        raise InvalidModelError("its input should have 3 or 4 axes")
    is_packed, width = rank_of(x) == 3, shape_of(x)[-1]
    if width is None:
        raise UnsupportedError("the size of its heads is dynamic; fix the inputs with --input-shape")
    if is_packed:
        if num_heads < 1 or width % num_heads:
            raise InvalidModelError(f"its {width} features do not split into {num_heads} heads")
        width //= num_heads
        x = b.op("Reshape", x, [0, 0, num_heads, width])
    rotated = rotary_embedding_dim or width
    if rotated % 2 or not 0 < rotated <= width:
        raise InvalidModelError(f"it cannot rotate {rotated} of {width} features in pairs")
    half = rotated // 2

    def features(value: ir.Value, start: int, stop: int, stride: int = 1) -> ir.Value:
        return b.op("Slice", value, [start], [stop], [-1], [stride])

    def for_each_head(table: ir.Value) -> ir.Value:
        rows = table if positions is None else b.op("Gather", table, positions)
        return b.op("Unsqueeze", features(rows, 0, half), [2 if is_packed else 1])

    cos, sin = for_each_head(cos), for_each_head(sin)
    if interleaved:
        first, second = features(x, 0, rotated, 2), features(x, 1, rotated, 2)
    else:
        first, second = features(x, 0, half), features(x, half, rotated)
    parts = [
        b.op("Sub", b.op("Mul", cos, first), b.op("Mul", sin, second)),
        b.op("Add", b.op("Mul", sin, first), b.op("Mul", cos, second)),
    ]
    if interleaved:
        pairs = b.op("Concat", *(b.op("Unsqueeze", part, [4]) for part in parts), axis=4)
        parts = [b.op("Reshape", pairs, [0, 0, 0, rotated])]
    if rotated < width:
        parts.append(features(x, rotated, END))
    y = b.op("Concat", *parts, axis=3) if len(parts) > 1 else parts[0]
    return b.op("Reshape", y, [0, 0, num_heads * width]) if is_packed else y
