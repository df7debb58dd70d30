"""Refuses the options that cannot be honoured for a target, a model or the given inputs.

An option whose wish is already true of the result is honoured, as --quant float is for a float model.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from bridge.checking.inputs import images
from bridge.errors import UsageError
from bridge.formats import Source, Target
from bridge.frontends.shapes import input_shapes
from bridge.hub.editing import walk
from bridge.hub.model import Hub
from bridge.hub.semantics import semantics_of
from bridge.hub.tensors import Port
from bridge.hub.values import origin_of
from bridge.options import CheckOptions, Options

_INTEGER_LAYERS = ("IntAveragePool", "IntConv", "IntConvTranspose", "IntMatMul", "Rescale")
_MOST_COLOURS = 4


def check_target(options: Options, target: Target) -> None:
    for flag, is_given in {"--fp16": options.fp16, "--ncnn-version": options.ncnn_version}.items():
        if is_given and target.name != "ncnn":
            raise UsageError(f"{flag} applies to ncnn only")
    if options.integer_io and target.name == "ncnn":
        raise UsageError("ncnn's blobs are floats; leave out --integer-io")
    for_onnx = {"--float-io": options.float_io, "--layout": options.layout != "source", "--opset": options.opset}
    for flag, is_given in for_onnx.items():
        if is_given and target.name != "onnx":
            raise UsageError(f"{flag} applies to ONNX only")


def check_quant(hub: Hub, options: Options) -> None:
    """For a hub as its frontend left it."""
    for node in walk(hub.graph) if options.quant in ("qdq", "float") else ():
        origin = origin_of(node)
        is_from_tosa = semantics_of(node).tosa is not None
        if options.quant == "qdq" and is_from_tosa and node.op_type in _INTEGER_LAYERS:
            raise UsageError(
                f"--quant qdq cannot be honoured: {origin} is TOSA's integer arithmetic, which bridge cannot turn "
                "into float operators between QuantizeLinear and DequantizeLinear; leave out --quant"
            )
        if origin.kind == "DynamicQuantizeLinear":
            raise UsageError(
                f"--quant {options.quant} cannot be honoured: {origin} finds its scale as the model runs, and keeps "
                "its integer arithmetic; leave out --quant, or convert the model from before it was quantized"
            )


def check_channels_first(hub: Hub, axes: Sequence[set[int]], source: Source) -> None:
    """After --layout nchw. `axes` has the channel axes that were found for each input and output."""
    if source.name == "onnx":  # its images have their channels first, unless the operators show otherwise
        return
    ports = list(zip((*hub.inputs, *hub.outputs), axes, strict=True))
    is_first = [port.perm is not None or 1 in found for port, found in ports]
    left = [port for (port, _), first in zip(ports, is_first, strict=True) if not first and _may_be_image(port)]
    names = ", ".join(repr(port.name) for port in left)
    cause = "no convolution or pooling takes that as a batch of images, so its channels are not known"
    # A last axis that is too long for a picture's channels is more often a width, or no part of an image.
    if not any(is_first) and any((port.shape[-1] or 0) <= _MOST_COLOURS for port in left):
        raise UsageError(f"--layout nchw cannot be honoured for {names}: {cause}; leave out --layout")
    if left:
        hub.note(f"--layout nchw leaves {names} in the source's layout: {cause}")


def _may_be_image(port: Port) -> bool:
    is_lone_picture = len(port.shape) == 3 and port.shape[0] not in (1, None) and port.shape[2] == 3
    return len(port.shape) > 3 or is_lone_picture


def check_shapes(inputs: Sequence[Port], options: Options) -> None:
    """For an ncnn model with a manifest, which has fixed them."""
    input_shapes([(port.name, port.shape) for port in inputs], options)


def check_input_range(checks: CheckOptions) -> None:
    if checks.input_range is not None and checks.inputs is not None and not _has_pictures(checks.inputs):
        raise UsageError("--input-range is for generated inputs and pictures, and --inputs has neither; leave out one")


def _has_pictures(given: object) -> bool:
    if isinstance(given, str | os.PathLike):
        path = Path(given)
        if not os.path.exists(path):  # noqa: PTH110 (loading it gives the better message)
            return True
        return any(each.suffix.lower() in images.SUFFIXES for each in (path.glob("*") if path.is_dir() else [path]))
    items = given.values() if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else ()
    return any(map(_has_pictures, items))
