"""Joins float operators that a runtime has as one. Each rewrite looks at the last node of its pattern."""

import functools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from bridge.hub.builder import Builder
from bridge.hub.editing import Rewrite, prune, rewrite
from bridge.hub.model import Hub
from bridge.hub.semantics import hints_of
from bridge.hub.values import FLOAT32, dtype_of
from bridge.passes.fusions import activations, affine, gates, norms, reductions, windows
from bridge.passes.fusions.norm_layers import Abilities


def fuse(hub: Hub, *, rms_norm: bool = True, transposed_norms: bool = True) -> None:
    """Runs every fusion. `rms_norm` and `transposed_norms` say what the target has; see `Abilities`."""
    fuse_gates(hub)
    # Activations go first: the constants in their patterns would otherwise vanish into the weights before them.
    _apply(hub, activations.REWRITES)
    _apply(hub, windows.REWRITES | reductions.REWRITES)
    _apply(hub, norms.rewrites(Abilities(rms_norm, transposed_norms)))
    _apply(hub, affine.rewrites(keep_whole_weights=hub.holds_integers))


def fuse_gates(hub: Hub) -> None:
    """Finds GELU and Mish only."""
    _apply(hub, gates.REWRITES)


def fuse_channels_last_norms(hub: Hub) -> None:
    """Finds only the instance norms of images whose channels are not their second axis."""
    _apply(hub, norms.rewrites(Abilities(rms=False, any_axes=True, only_inner_channels=True)))


def _apply(hub: Hub, rewrites: Mapping[str, Sequence[Rewrite]]) -> None:
    rewrite(
        hub.graph, {kind: [functools.partial(_in_float32, fusion) for fusion in rewrites[kind]] for kind in rewrites}
    )
    prune(hub.graph)


def _in_float32(fusion: Rewrite, b: Builder, node: ir.Node) -> ir.Value | None:
    """Applies a fusion to float32 only. In a narrower type, or before a tie, the roundings are part of the result."""
    return fusion(b, node) if dtype_of(node.outputs[0]) == FLOAT32 and not hints_of(node).rounds_alone else None
