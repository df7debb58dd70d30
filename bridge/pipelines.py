"""Which passes run, and in what order, on the way to each target."""

from collections.abc import Callable

from bridge.errors import UnsupportedError, UsageError
from bridge.hub.editing import copy_hub, walk
from bridge.hub.model import Hub
from bridge.options import Options
from bridge.passes.constants import fold_constants
from bridge.passes.decompose import RULES, decompose
from bridge.passes.exact_division import divide_exactly, keep_roundings
from bridge.passes.float32 import compute_in_float32
from bridge.passes.fusions import fuse, fuse_channels_last_norms, fuse_gates
from bridge.passes.fusions.affine import as_dense_layers
from bridge.passes.fusions.slices import join_slices
from bridge.passes.guard_nan import guard_nan
from bridge.passes.layout.channels_last import put_channels_last
from bridge.passes.layout.transposes import choose_layouts
from bridge.passes.quantization.io_types import float_interface, integer_interface
from bridge.passes.quantization.qdq_pairs import pair_up
from bridge.passes.quantization.to_float import is_quantized, to_float, without_rounding
from bridge.passes.quantization.to_float.softmax import replace_integer_softmaxes
from bridge.passes.quantization.to_integer import as_qdq, as_source, to_integer
from bridge.passes.simplify import reshape_for_transpose, simplify
from bridge.passes.strict_nan import express_nan_modes

# The integer kernels of these need more bits than float32 has.
_FLOAT_IN_NCNN = ("Softmax",)
_RMS_NORM_OPSET = 23


def reference_of(hub: Hub, options: Options) -> Hub:
    """The hub that verification holds both ends to. The fewer passes it has seen, the fewer faults it can share."""
    reference = copy_hub(hub)
    as_source(reference)
    if options.strict_nan:
        express_nan_modes(reference)
    return reference


def for_onnx(hub: Hub, options: Options) -> None:
    if options.strict_nan:
        express_nan_modes(hub)
    if options.float_io:
        float_interface(hub)
    if options.integer_io:
        integer_interface(hub)
    if options.quant == "exact":
        to_integer(hub, wide=True)
    else:
        as_qdq(hub, wide=True, rounds=options.quant != "float")
    _tidy(hub)
    choose_layouts(hub, channels_first_interface=options.layout == "nchw")
    if options.quant == "float":
        replace_integer_softmaxes(hub)
        without_rounding(hub)
        _tidy(hub)
    if not options.strict_nan:
        keep_roundings(hub)
        fuse(hub, rms_norm=(options.opset or hub.opset) >= _RMS_NORM_OPSET, transposed_norms=False)
    reshape_for_transpose(hub)
    pair_up(hub)


def for_ncnn(hub: Hub, options: Options) -> None:
    if options.strict_nan:
        raise UnsupportedError("ncnn's kernels keep neither NaN nor infinities; leave out --strict-nan")
    from bridge.backends.ncnn import has_layer

    if options.quant in (None, "exact"):
        to_integer(hub, keep=_FLOAT_IN_NCNN)
    else:
        as_qdq(hub, keep=_FLOAT_IN_NCNN, rounds=options.quant != "float")
    _tidy(hub)
    replace_integer_softmaxes(hub)
    compute_in_float32(hub)
    keep_roundings(hub)
    fuse_gates(hub)
    fuse_channels_last_norms(hub)
    decompose(hub, RULES.keys(), keep=lambda node: has_layer(node) or is_quantized(node))
    choose_layouts(hub, channels_first_interface=True)
    to_float(hub, rounds=options.quant != "float")
    _tidy(hub)
    choose_layouts(hub)
    as_dense_layers(hub)
    reshape_for_transpose(hub)
    keep_roundings(hub)  # again, for the nodes that the passes since have made
    fuse(hub)
    guard_nan(hub)
    divide_exactly(hub, keeps_infinities=False)  # after the guards, which look for divisions
    simplify(hub)
    join_slices(hub)


def for_tosa(hub: Hub, options: Options) -> None:
    """TOSA has nan_mode itself, so --strict-nan adds nothing."""
    if options.quant not in (None, "exact") and any(map(is_quantized, walk(hub.graph))):
        raise UsageError(f"TOSA computes quantized operators in integers; leave out --quant {options.quant}")
    if options.integer_io:
        integer_interface(hub)
    decompose(hub, ["Resize"])  # only on a grid has it an integer kernel
    to_integer(hub)
    _tidy(hub)
    keep_roundings(hub)
    decompose(hub, RULES.keys() - {"Div"})  # first, since rules such as that of QuantizeLinear divide too
    divide_exactly(hub, keeps_infinities=True)
    decompose(hub, RULES.keys())
    put_channels_last(hub)
    _tidy(hub)
    choose_layouts(hub)


def _tidy(hub: Hub) -> None:
    fold_constants(hub)
    simplify(hub)


PIPELINES: dict[str, Callable[[Hub, Options], None]] = {
    "onnx": for_onnx,
    "ncnn": for_ncnn,
    "mlir": for_tosa,
    "tosa": for_tosa,
}
