"""The old forms of the elementwise, layout and type operators: mostly attributes that became operands."""

import numpy as np

from bridge.tosa.graph import DType, Operator, Tensor
from bridge.tosa.packing import bits
from bridge.tosa.shapes import is_static
from bridge.tosa.upgrade.layers import as_pixels
from bridge.tosa.upgrade.rewriter import (
    Rewrite,
    Rewriter,
    constant,
    drop,
    elements,
    expect_inputs,
    shape_operand,
    splat,
    take,
    zero_point,
)

_NARROW = (DType.INT8, DType.INT16)


def _shape_attributes(*names: str) -> Rewrite:
    def rewrite(rewriter: Rewriter, op: Operator) -> None:
        expect_inputs(op, 1, 1 + len(names))
        if len(op.inputs) == 1:
            op.inputs += [shape_operand(op, name, take(op, name)) for name in names]
        drop(op, *names)  # 0.90 may keep the table beside the operands
        rewriter.keep(op)

    return rewrite


def _reshape(rewriter: Rewriter, op: Operator) -> None:
    """The old tools go by the declared output, whatever `new_shape` says."""
    expect_inputs(op, 1, 2)
    if len(op.inputs) == 1:
        declared = op.outputs[0].shape
        op.inputs.append(shape_operand(op, "shape", declared if is_static(declared) else take(op, "new_shape")))
    drop(op, "new_shape")
    rewriter.keep(op)


def _pad(rewriter: Rewriter, op: Operator) -> None:
    expect_inputs(op, 1, 2, 3)
    source = op.inputs[0]
    if len(op.inputs) == 1:
        op.inputs.append(shape_operand(op, "padding", take(op, "padding")))
    if len(op.inputs) == 2:
        value = op.attributes.get("pad_const_fp" if source.dtype.is_float else "pad_const_int", 0)
        op.inputs.append(constant(op, "pad_const", [value], source.dtype, source.unsigned))
    drop(op, "padding", "pad_const_fp", "pad_const_int")
    rewriter.keep(op)


def _clamp(rewriter: Rewriter, op: Operator) -> None:
    expect_inputs(op, 1)
    dtype = op.inputs[0].dtype
    if "min_val" not in op.attributes:
        low, high = (take(op, f"{end}_{'fp' if dtype.is_float else 'int'}") for end in ("min", "max"))
        if dtype in _NARROW:  # the bounds are int32, and one beyond the type's range means no bound
            low, high = max(low, np.iinfo(dtype.numpy).min), min(high, np.iinfo(dtype.numpy).max)
        op.attributes["min_val"], op.attributes["max_val"] = elements(op, "the bound", [low, high], dtype)
    drop(op, "min_fp", "max_fp", "min_int", "max_int")
    rewriter.keep(op)


def _matmul(rewriter: Rewriter, op: Operator) -> None:
    expect_inputs(op, 2, 4)
    if len(op.inputs) == 2:
        op.inputs += [zero_point(op, "a_zp", op.inputs[0]), zero_point(op, "b_zp", op.inputs[1])]
    rewriter.keep(op)


def _negate(rewriter: Rewriter, op: Operator) -> None:
    expect_inputs(op, 1, 3)
    if len(op.inputs) == 1:
        op.inputs += [zero_point(op, name, op.inputs[0]) for name in ("input1_zp", "output_zp")]
    rewriter.keep(op)


def _mul(rewriter: Rewriter, op: Operator) -> None:
    expect_inputs(op, 2, 3)
    if len(op.inputs) == 2:
        op.inputs.append(constant(op, "shift", [op.attributes.pop("shift", 0)], DType.INT8))
    rewriter.keep(op)


def _table(rewriter: Rewriter, op: Operator) -> None:
    expect_inputs(op, 1, 2)
    if len(op.inputs) == 1:
        op.inputs.append(constant(op, "table", take(op, "table"), op.inputs[0].dtype))
    rewriter.keep(op)


def _fft(rewriter: Rewriter, op: Operator) -> None:
    op.attributes.setdefault("local_bound", False)
    rewriter.keep(op)


def _logical_shift(rewriter: Rewriter, op: Operator) -> None:
    """0.x shifts any type by up to 31 bits, 1.0 by less than the type's width. So shift narrow types as int32."""
    expect_inputs(op, 2)
    (value, count), (result,) = op.inputs, op.outputs
    narrow = value.dtype in _NARROW and value.dtype is count.dtype is result.dtype
    if not narrow or (count.data is not None and count.data.max(initial=0) < bits(value.dtype)):
        rewriter.keep(op)
        return
    as_int32 = rewriter.cast(op, value, DType.INT32)
    if op.kind == "LOGICAL_RIGHT_SHIFT":
        mask = splat(op, "mask", 2 ** bits(value.dtype) - 1, as_int32)
        as_int32 = rewriter.add(
            op, "BITWISE_AND", [as_int32, mask], Tensor(f"{value.name}/bits", as_int32.dtype, as_int32.shape)
        )
    shifted = Tensor(f"{result.name}/int32", DType.INT32, result.shape)
    rewriter.add(op, op.kind, [as_int32, rewriter.cast(op, count, DType.INT32)], shifted)
    rewriter.add(op, "CAST", [shifted], result)


def _rescale(rewriter: Rewriter, op: Operator) -> None:
    expect_inputs(op, 1, 5)
    source, result, flags = op.inputs[0], op.outputs[0], op.attributes
    flags["input_unsigned"] = source.unsigned or flags.get("input_unsigned", False)
    flags["output_unsigned"] = result.unsigned or flags.get("output_unsigned", False)
    flags.setdefault("rounding_mode", "DOUBLE_ROUND" if flags.pop("double_round", False) else "SINGLE_ROUND")
    if len(op.inputs) == 1:
        op.inputs += _scale_operands(op)
        op.inputs.append(zero_point(op, "input_zp", source, flags["input_unsigned"]))
        op.inputs.append(zero_point(op, "output_zp", result, flags["output_unsigned"]))
    # 1.0 allows one unsigned side, and only between 8 and 16 bits. Any other uint8 passes through int8.
    wide_input, wide_output = source.dtype not in _NARROW, result.dtype not in _NARROW
    if source.dtype is DType.INT8 and flags["input_unsigned"] and (wide_output or flags["output_unsigned"]):
        _make_signed(op, "input")
        op.inputs[0] = _flip_sign_bit(rewriter, op, source, _signed_twin(source))
    if result.dtype is DType.INT8 and flags["output_unsigned"] and (wide_input or flags["input_unsigned"]):
        _make_signed(op, "output")
        op.outputs = [signed := _signed_twin(result)]
        _keep_rescale(rewriter, op)
        _flip_sign_bit(rewriter, op, signed, result)
    else:
        _keep_rescale(rewriter, op)


def _keep_rescale(rewriter: Rewriter, op: Operator) -> None:
    """1.0 cannot reshape int48, so such a FULLY_CONNECTED's result is rescaled first and made a matrix then."""
    source, result = op.inputs[0], op.outputs[0]
    rewriter.keep(op)
    if source in rewriter.wide_results and len(result.shape) == 2:
        op.inputs[0], op.outputs = rewriter.wide_results[source], [as_pixels(result)]
        rewriter.reshape(op, op.outputs[0], result)


def _scale_operands(op: Operator) -> list[Tensor]:
    multiplier, shift = np.array(take(op, "multiplier"), np.int64), np.array(take(op, "shift"), np.int64)
    if multiplier.shape == shift.shape:  # TensorFlow wrote shifts of 63, past the limit; they round every value to 0
        multiplier, shift = np.where(shift == 63, 0, multiplier), np.where(shift == 63, 62, shift)
    width = DType.INT32 if op.attributes.get("scale32") else DType.INT16
    return [constant(op, "multiplier", multiplier, width), constant(op, "shift", shift, DType.INT8)]


def _make_signed(op: Operator, side: str) -> None:
    """Gives one side of a RESCALE the flag and the zero point that suit a flipped sign bit."""
    index = 3 if side == "input" else 4
    old = op.inputs[index]
    if old.data is not None and old.dtype is DType.INT8:
        op.attributes[f"{side}_unsigned"] = False
        op.inputs[index] = Tensor(old.name, old.dtype, old.shape, old.data ^ np.int8(-128))


def _signed_twin(tensor: Tensor) -> Tensor:
    return Tensor(f"{tensor.name}/signed", tensor.dtype, tensor.shape)


def _flip_sign_bit(rewriter: Rewriter, op: Operator, source: Tensor, result: Tensor) -> Tensor:
    """That turns a uint8 into an int8 that is 128 less, and back."""
    sign_bit = splat(op, "sign_bit", -128, source)
    return rewriter.add(op, "BITWISE_XOR", [source, sign_bit], result)


REWRITES: dict[str, Rewrite] = {
    "CLAMP": _clamp,
    "FFT2D": _fft,
    "LOGICAL_LEFT_SHIFT": _logical_shift,
    "LOGICAL_RIGHT_SHIFT": _logical_shift,
    "MATMUL": _matmul,
    "MUL": _mul,
    "NEGATE": _negate,
    "PAD": _pad,
    "RESCALE": _rescale,
    "RESHAPE": _reshape,
    "RESIZE": _shape_attributes("scale", "offset", "border"),
    "RFFT2D": _fft,
    "SLICE": _shape_attributes("start", "size"),
    "TABLE": _table,
    "TILE": _shape_attributes("multiples"),
}
