"""The padding that `auto_pad`, `output_shape` and `ceil_mode` imply."""

import itertools

import pytest

import bridge
from tests.harness import check
from tests.networks import Network

UPPER, LOWER = "SAME_UPPER", "SAME_LOWER"


def window(n, kind, size, kernel, stride, **attributes):
    x, sizes = n.input(1, 2, size, size), {"kernel_shape": [kernel] * 2, "strides": [stride] * 2}
    weights = [n.weights(2, 2, kernel, kernel)] if "Conv" in kind else []
    return n.op(kind, x, *weights, **sizes | attributes)


@pytest.mark.parametrize("to", ["onnx", "ncnn", "tosa"])
def test_same_padding_where_onnx_and_onnxruntime_agree(tmp_path, to):
    n = Network()
    for kind, mode in itertools.product(("Conv", "ConvTranspose", "MaxPool", "AveragePool"), (UPPER, LOWER)):
        window(n, kind, 8, 3, 2, auto_pad=mode)
    # The last elements are never read.
    window(n, "AveragePool", 8, 1, 2, auto_pad=UPPER), window(n, "AveragePool", 8, 2, 4, auto_pad=LOWER)
    window(n, "Conv", 8, 2, 4, auto_pad=UPPER), window(n, "Conv", 8, 1, 4, auto_pad=LOWER)
    window(n, "ConvTranspose", 4, 2, 3, auto_pad=UPPER, dilations=[2, 2])
    window(n, "ConvTranspose", 4, 1, 2, auto_pad=UPPER, output_shape=[8, 8])
    check(n.save(tmp_path), to)


@pytest.mark.parametrize(
    ("kind", "mode", "size", "kernel", "stride", "dilation"),
    [
        ("MaxPool", UPPER, 8, 3, 1, 2),
        ("MaxPool", UPPER, "dynamic", 3, 2, 2),
        ("AveragePool", LOWER, 8, 3, 2, 2),
        ("AveragePool", UPPER, 8, 2, 4, 1),
        ("LpPool", LOWER, 8, 1, 4, 1),
        ("Conv", UPPER, 8, 1, 4, 1),
        ("Conv", LOWER, 10, 1, 5, 1),
        ("ConvTranspose", UPPER, 8, 1, 2, 1),
        ("ConvTranspose", LOWER, "dynamic", 2, 3, 1),
    ],
)
def test_same_padding_is_refused_where_they_disagree(tmp_path, kind, mode, size, kernel, stride, dilation):
    n = Network()
    window(n, kind, size, kernel, stride, auto_pad=mode, dilations=[dilation] * 2)
    with pytest.raises(bridge.UnsupportedError, match=f"{kind} at .* disagree on auto_pad .* explicit pads"):
        bridge.to_onnx(n.save(tmp_path), verify=False)


def test_same_padding_of_a_dynamic_image(tmp_path):
    n = Network()
    window(n, "Conv", "size", 3, 1, auto_pad=LOWER), window(n, "MaxPool", "size", 3, 2, auto_pad=UPPER)
    window(n, "ConvTranspose", "size", 3, 2, auto_pad=LOWER)
    check(n.save(tmp_path), "onnx")


def test_a_dilated_convolution_follows_the_definition(tmp_path):
    """onnxruntime does not run it with `auto_pad`, so the same layer with its pads stated is the reference."""
    sources = []
    for name, padding in {"implied": {"auto_pad": LOWER}, "stated": {"pads": [2, 2, 1, 1]}}.items():
        n = Network()
        window(n, "Conv", 8, 3, 2, dilations=[2, 2], **padding)
        sources.append(n.save(tmp_path).rename(tmp_path / f"{name}.onnx"))
    converted = bridge.convert(sources[0], tmp_path / "converted.onnx", verify=False)
    assert bridge.verify(sources[1], converted.files[0]).complete


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose", "MaxPool"])
@pytest.mark.parametrize("wrong", [{"strides": [2, 2, 2]}, {"dilations": [0, 1]}, {"auto_pad": "SAME"}])
def test_a_malformed_window_is_invalid(tmp_path, kind, wrong):
    n = Network()
    window(n, kind, 8, 3, 2, **{"auto_pad": UPPER} | wrong)
    with pytest.raises(bridge.InvalidModelError, match=next(iter(wrong))):
        bridge.to_onnx(n.save(tmp_path), verify=False)


@pytest.mark.parametrize("to", ["onnx", "ncnn", "tosa"])
def test_ceil_mode_has_no_window_that_starts_in_the_padding(tmp_path, to):
    n = Network(17)
    x = n.input(1, 2, 5, 6)
    for kind in ("MaxPool", "AveragePool"):
        n.op(kind, x, kernel_shape=[2, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
        n.op(kind, x, kernel_shape=[1, 1], strides=[2, 3], ceil_mode=1)
    shapes = [port.shape[2:] for port in check(n.save(tmp_path), to).outputs]
    assert shapes == [(3, 4), (3, 2)] * 2
