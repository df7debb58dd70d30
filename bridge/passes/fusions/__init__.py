"""Joins float operators that a runtime has as one. Each rule looks at the last node of its pattern."""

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
    """Activations go first: the constants in their patterns would otherwise vanish into the weights before them."""
    fuse_gates(hub)
    _apply(hub, activations.RULES)
    _apply(hub, windows.RULES | reductions.RULES)
    _apply(hub, norms.rules(Abilities(rms_norm, transposed_norms)))
    _apply(hub, affine.rules(keep_whole_weights=hub.holds_integers))


def fuse_gates(hub: Hub) -> None:
    """A target that decomposes Softplus runs this before, while Mish can still be told."""
    _apply(hub, gates.RULES)


def fuse_channels_last_norms(hub: Hub) -> None:
    """Run it before layouts are chosen: like a convolution, an instance norm shows where an image has its channels."""
    _apply(hub, norms.rules(Abilities(rms=False, any_axes=True, only_inner_channels=True)))


def _apply(hub: Hub, rules: Mapping[str, Sequence[Rewrite]]) -> None:
    rewrite(hub.graph, {kind: [functools.partial(_in_float32, rule) for rule in rules[kind]] for kind in rules})
    prune(hub.graph)


def _in_float32(rule: Rewrite, b: Builder, node: ir.Node) -> ir.Value | None:
    """In a narrower type the roundings between the operators are part of the result, and so they are before a tie."""
    return rule(b, node) if dtype_of(node.outputs[0]) == FLOAT32 and not hints_of(node).rounds_alone else None
