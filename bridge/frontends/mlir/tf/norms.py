"""Biases and normalizations for each channel."""

import onnx_ir as ir

from bridge.frontends.mlir.tf.layouts import Layout, require_kernels
from bridge.frontends.mlir.tf.lowering import Lowering
from bridge.frontends.mlir.tf.schemas import OPERATORS
from bridge.frontends.tensorflow import reductions
from bridge.frontends.tensorflow.checks import require, require_alike, require_floats
from bridge.hub.values import dtype_of, rank_of, shape_of


@OPERATORS.register("tf.BiasAdd", "tf.BiasAddV1")
def _bias_add(b: Lowering, x: ir.Value, bias: ir.Value, *, data_format: str = "NHWC") -> ir.Value:
    require_alike(x, bias)
    require(rank_of(x) > 1 and rank_of(bias) == 1, "its input should have two axes or more, and its bias one")
    after = rank_of(x) - 1 - Layout(b, data_format, rank_of(x)).channels
    return b.op("Add", x, b.reshape(bias, [*shape_of(bias), *[1] * after]))


@OPERATORS.register("tf.FusedBatchNorm", "tf.FusedBatchNormV2", "tf.FusedBatchNormV3")
def _batch_norm(
    b: Lowering,
    x: ir.Value,
    scale: ir.Value,
    offset: ir.Value,
    mean: ir.Value,
    variance: ir.Value,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,  # only for the results that serve training
    data_format: str = "NHWC",
    is_training: bool = True,
) -> ir.Value:
    """Keras 2 also writes LayerNormalization so, with `is_training`: the statistics are those of the input."""
    parameters = [scale, offset] if is_training else [scale, offset, mean, variance]
    require_floats(x)
    require_floats(*parameters)
    layout = Layout(b, data_format, 5 if "D" in data_format else 4)
    wide = b.cast(layout.enter(x), dtype_of(scale))
    sizes = {shape_of(each) for each in parameters}
    fits = len(sizes) == 1 and rank_of(scale) == 1 and len({shape_of(wide)[1], shape_of(scale)[0]} - {None}) <= 1
    require(fits, "its parameters should have a value for each channel")
    if is_training:
        axes, column = [0, *range(2, layout.rank)], [*shape_of(scale), *[1] * (layout.rank - 2)]
        centred = b.op("Sub", wide, b.op("ReduceMean", wide, axes))
        spread = b.op("Sqrt", b.op("Add", b.op("ReduceMean", b.op("Mul", centred, centred), axes), epsilon))
        y = b.op("Add", b.op("Mul", b.op("Div", centred, spread), b.reshape(scale, column)), b.reshape(offset, column))
    else:
        y = b.op("BatchNormalization", wide, *parameters, epsilon=epsilon)
    return layout.leave(b.cast(y, dtype_of(x)))


@OPERATORS.register("tf.LRN")
def _local_response_norm(
    b: Lowering, x: ir.Value, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> ir.Value:
    require_kernels(x)
    return reductions.local_response_norm(b, x, depth_radius, bias, alpha, beta)
