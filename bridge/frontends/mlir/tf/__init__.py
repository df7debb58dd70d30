"""The TF dialect, lowered operator by operator. Fusing is left to the passes."""

from bridge.frontends.mlir.tf import (  # noqa: F401 (each registers its operators)
    control,
    elementwise,
    fake_quant,
    filters,
    images,
    indexing,
    layers,
    lists,
    movement,
    norms,
    products,
    reductions,
)
from bridge.frontends.mlir.tf.interface import lower
from bridge.frontends.mlir.tf.schemas import OPERATORS

__all__ = ["OPERATORS", "lower"]
