"""The old forms of convolutions, FULLY_CONNECTED and pooling."""

from bridge.errors import UnsupportedError
from bridge.hub.shapes import show
from bridge.tosa.graph import DType, Operator, Tensor
from bridge.tosa.shapes import window
from bridge.tosa.signatures import broken, check_arguments
from bridge.tosa.upgrade.rewriter import Rewrite, Rewriter, drop, expect_inputs, shape_operand, zero_point


def _convolution(rewriter: Rewriter, op: Operator) -> None:
    expect_inputs(op, 3, 5)
    result = op.outputs[0].dtype
    if len(op.inputs) == 3:
        source, weight, bias = op.inputs
        # 1.0 has no convolution from a 16-bit float to fp32.
        if result is DType.FP32 and source.dtype is weight.dtype and source.dtype in (DType.FP16, DType.BF16):
            source, weight = rewriter.cast(op, source, result), rewriter.cast(op, weight, result)
        op.inputs = [source, weight, bias, zero_point(op, "input_zp", source), zero_point(op, "weight_zp", weight)]
    op.attributes.setdefault("acc_type", DType.FP32 if result is DType.BF16 else result)
    op.attributes.setdefault("local_bound", False)
    drop(op, "output_shape")
    if op.kind != "TRANSPOSE_CONV2D":
        _trim_unread_edge(rewriter, op)
    rewriter.keep(op)


def _fully_connected(rewriter: Rewriter, op: Operator) -> None:
    expect_inputs(op, 3)
    (source, weight, bias), (result,) = op.inputs, op.outputs
    for tensor in (source, weight, result):
        if len(tensor.shape) != 2:
            raise broken(op, f"{tensor.name!r} should have rank 2, but its shape is {show(tensor.shape)}")
    if weight.data is None and weight.dtype is DType.INT4:
        raise UnsupportedError(
            f"{op}: TOSA 1.0 cannot reshape the int4 weights {weight.name!r} unless they are constant"
        )
    pixels, kernel, convolved = as_pixels(source), as_pixels(weight), as_pixels(result)
    for old, new in ((source, pixels), (weight, kernel)):
        if old.data is None:
            rewriter.reshape(op, old, new)
    geometry = {"pad": (0, 0, 0, 0), "stride": (1, 1), "dilation": (1, 1)}
    pointwise = Operator("CONV2D", [pixels, kernel, bias], [convolved], op.attributes | geometry, op.location)
    _convolution(rewriter, pointwise)
    rewriter.reshape(op, convolved, result)
    if result.dtype is DType.INT48:
        rewriter.wide_results[result] = convolved


def as_pixels(matrix: Tensor) -> Tensor:
    """[N, C] as [N, 1, 1, C]."""
    data = None if matrix.data is None else matrix.data[:, None, None]
    return Tensor(f"{matrix.name}/pixels", matrix.dtype, (matrix.shape[0], 1, 1, matrix.shape[1]), data)


def _pool(rewriter: Rewriter, op: Operator) -> None:
    expect_inputs(op, 1, 3)
    source = op.inputs[0]
    if op.kind == "MAX_POOL2D":
        drop(op, "input_zp", "output_zp", "acc_type")
    else:
        if len(op.inputs) == 1:
            op.inputs = [source, zero_point(op, "input_zp", source), zero_point(op, "output_zp", source)]
        if op.attributes.get("acc_type", "UNKNOWN") == "UNKNOWN":
            op.attributes["acc_type"] = DType.FP32 if source.dtype.is_float else DType.INT32
    _trim_unread_edge(rewriter, op)
    rewriter.keep(op)


def _trim_unread_edge(rewriter: Rewriter, op: Operator) -> None:
    """TensorFlow wrote strides that do not divide exactly. Cut off the padding, then the input, that is never read."""
    check_arguments(op)
    source, axes = op.inputs[0], window(op)
    pad, stride = list(op.attributes["pad"]), op.attributes["stride"]
    if len(pad) != 2 * len(axes) or len(stride) != len(axes) or min(pad) < 0 or min(stride) < 1:
        return  # validation says what is wrong
    shape = list(source.shape)
    for axis, (size, extent) in enumerate(axes):
        if size and extent and (travel := size + pad[2 * axis] + pad[2 * axis + 1] - extent) > 0:
            unread = travel % stride[axis]
            from_padding = min(unread, pad[2 * axis + 1])
            pad[2 * axis + 1] -= from_padding
            shape[axis + 1] = size - (unread - from_padding)
    if (tuple(shape), pad) == (source.shape, list(op.attributes["pad"])):
        return
    rewriter.warnings.append(
        f"{op}: stride {show(stride)} does not divide the padded input exactly, as TOSA demands; "
        "the edge that the kernel never reaches is left out"
    )
    op.attributes["pad"] = tuple(pad)
    if tuple(shape) != source.shape:
        bounds = [shape_operand(op, "start", (0,) * len(shape)), shape_operand(op, "size", tuple(shape))]
        trimmed = Tensor(f"{source.name}/trimmed", source.dtype, tuple(shape))
        op.inputs[0] = rewriter.add(op, "SLICE", [source, *bounds], trimmed)


REWRITES: dict[str, Rewrite] = {
    **dict.fromkeys(("CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D"), _convolution),
    **dict.fromkeys(("AVG_POOL2D", "MAX_POOL2D"), _pool),
    "FULLY_CONNECTED": _fully_connected,
}
