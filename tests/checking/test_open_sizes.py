"""ncnn files with open sizes, mostly written by hand so that they can hold a fault."""

import json

import numpy as np
import pytest
from PIL import Image

import bridge
from bridge.backends.ncnn.param_writer import ParamWriter
from tests.harness import check
from tests.networks import Network

FLATTEN = "0=-1 1=2"  # a Reshape's parameters


def entry(name, blob, shape, **more):
    """A float tensor of the manifest, whose blob is its shape without the batch."""
    mapping = {"perm": list(range(len(shape))), "blob_shape": shape[1:], "scale": 1, "zero_point": 0}
    return {"name": name, "blob": blob, "dtype": "float32", "shape": shape} | mapping | more


def written(folder, layers, inputs, output, weights=b"", **more):
    blobs = sum(int(line.split()[3]) for line in layers)
    (folder / "m.ncnn.param").write_text("\n".join(["7767517", f"{len(layers)} {blobs}", *layers, ""]))
    (folder / "m.ncnn.bin").write_bytes(weights)
    (folder / "m.ncnn.json").write_text(json.dumps({"version": 2, "inputs": inputs, "outputs": [output]} | more))
    return folder / "m.ncnn.param"


def pair(folder, middle="Sigmoid s 1 1 a b", reshape=FLATTEN, **more):
    """A source that takes [1, 2, h, w], and an ncnn file for it."""
    n = Network()
    n.op("Reshape", n.op("Sigmoid", n.op("Relu", n.input(1, 2, "h", "w"))), [1, 2, -1])
    layers = ["Input in0 0 1 in0", "ReLU r 1 1 in0 a", middle, f"Reshape f 1 1 b out0 {reshape}"]
    inputs, output = [entry("x0", "in0", [1, 2, "h", "w"])], entry("y", "out0", [1, 2, None])
    return n.save(folder), written(folder, layers, inputs, output, **more)


def sizes(report):
    return {sample[0].shape[2:] for sample in report.tried[1]}


def test_a_right_file_passes_at_even_odd_and_least_sizes_and_in_half_precision(tmp_path):
    report = bridge.verify(*pair(tmp_path), layers=True)
    assert report.passed and report.half_precision
    assert sizes(report) == {(64, 96), (45, 59), (1, 1)}
    assert "Sigmoid" in [layer.operator for layer in report.legs[0].layers]


@pytest.mark.parametrize("shape", [(64, 96), (45, 59), (1, 1)])
@pytest.mark.parametrize("how", ["default", "one sample", "one given size"])
def test_a_frozen_size_is_caught(tmp_path, shape, how):
    given = {"inputs": np.linspace(-1, 1, 2 * np.prod(shape), dtype=np.float32).reshape(1, 2, *shape)}
    options = {"default": {}, "one sample": {"samples": 1}, "one given size": given}[how]
    models = pair(tmp_path, reshape=f"0={np.prod(shape)} 1=2")
    assert bridge.verify(*models, **options).differs


def test_a_wrong_layer_is_named(tmp_path):
    report = bridge.verify(*pair(tmp_path, middle="HardSigmoid s 1 1 a b"))
    assert report.differs and report.legs[0].first_fault.operator in ("Sigmoid", "Reshape")


def test_sizes_stay_within_a_limit_and_reach_it(tmp_path):
    source, param = pair(tmp_path, size_limits={"w": 20})
    for models in ((source, param), (param, param)):
        report = bridge.verify(*models)
        assert report.passed and max(width for _, width in sizes(report)) == 20


def test_sizes_stay_above_the_least_and_reach_it(tmp_path):
    report = bridge.verify(*pair(tmp_path, least_sizes={"h": 3, "w": 7}))
    assert report.passed and min(sizes(report)) == (3, 7)


def test_a_limit_that_the_file_does_not_reach_is_caught(tmp_path):
    n = Network()
    n.op("Relu", n.input(1, 2, "n"))
    layers = ["Input in0 0 1 in0", "ReLU r 1 1 in0 a", "Crop c 1 1 a out0 -23309=1,0 -23310=1,299 -23311=1,1"]
    ports = [entry("x0", "in0", [1, 2, "n"])], entry("y", "out0", [1, 2, "n"])
    assert bridge.verify(n.save(tmp_path), written(tmp_path, layers, *ports, size_limits={"n": 299})).passed
    assert bridge.verify(n.save(tmp_path), written(tmp_path, layers, *ports, size_limits={"n": 300})).differs


def test_a_window_is_not_tried_on_a_smaller_image(tmp_path):
    """onnxruntime gives a row there, where ONNX has none."""
    n = Network()
    n.op("MaxPool", n.op("Relu", n.input(1, 2, "h", "w")), kernel_shape=[3, 3], strides=[3, 3])
    layers = ["Input in0 0 1 in0", "ReLU r 1 1 in0 a", "Pooling p 1 1 a out0 1=3 2=3 5=1"]
    ports = [entry("x0", "in0", [1, 2, "h", "w"])], entry("y", "out0", [1, 2, None, None])
    report = bridge.verify(n.save(tmp_path), written(tmp_path, layers, *ports))
    assert report.passed and min(sizes(report)) == (4, 8)


def test_two_axes_of_one_name_get_unequal_sizes(tmp_path):
    n = Network()
    n.op("Relu", n.input(1, 2, "any", "any"))
    ports = [entry("x0", "in0", [1, 2, "h", "w"])], entry("y", "out0", [1, 2, "h", "w"])
    assert (45, 59) in sizes(
        bridge.verify(n.save(tmp_path), written(tmp_path, ["Input in0 0 1 in0", "ReLU r 1 1 in0 out0"], *ports))
    )


def test_run_and_inspect_take_the_sizes_of_the_user(tmp_path):
    _, param = pair(tmp_path, size_limits={"w": 20})
    assert bridge.run(param, input_shapes={"x0": (1, 2, 3, 20)}).samples[0]["y"].shape == (1, 2, 60)
    [outputs] = bridge.run(param, inputs=np.zeros((1, 2, 5, 7), np.float32)).samples
    np.testing.assert_allclose(outputs["y"], np.full((1, 2, 35), 0.5), 1e-6)
    found = bridge.inspect(param)
    assert "[1, 2, h, w]" in str(found) and "w is at most 20" in str(found)
    assert found.to_dict()["inputs"][0]["size_names"] == [None, None, "h", "w"]


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((1, 2, 4, 21), "has w = 21, and the ncnn file holds only up to 20"),
        ((1, 2, 2, 4), "has h = 2, and the ncnn file needs at least 3"),
        ((1, 3, 4, 4), r"is \[1, 2, ., .\]"),
    ],
)
def test_a_size_that_the_file_does_not_hold_for_is_a_usage_error(tmp_path, shape, cause):
    source, param = pair(tmp_path, size_limits={"w": 20}, least_sizes={"h": 3})
    for options in ({"input_shapes": [shape]}, {"inputs": np.ones(shape, np.float32)}):
        with pytest.raises(bridge.UsageError, match=cause):
            bridge.run(param, **options)
        with pytest.raises(bridge.UsageError, match=cause):
            bridge.verify(source, param, **options)
    with pytest.raises(bridge.UsageError, match=cause):
        bridge.inspect(param, input_shapes=[shape])


def test_a_picture_is_cut_to_a_size_that_strides_divide(tmp_path):
    Image.new("L", (70, 45)).save(tmp_path / "picture.png")
    ports = [entry("x", "in0", [1, 1, "h", "w"])], entry("y", "out0", [1, 1, "h", "w"])
    param = written(tmp_path, ["Input in0 0 1 in0", "ReLU r 1 1 in0 out0"], *ports)
    assert bridge.run(param, inputs=tmp_path / "picture.png").samples[0]["y"].shape == (1, 1, 32, 64)


def test_equal_names_have_equal_sizes_and_none_is_zero(tmp_path):
    layers = ["Input in0 0 1 in0", "Input in1 0 1 in1", "BinaryOp add 2 1 in0 in1 out0"]
    inputs = [entry("a", "in0", [1, "n", 3]), entry("b", "in1", [1, "n", 3])]
    param = written(tmp_path, layers, inputs, entry("y", "out0", [1, "n", 3]))
    assert bridge.run(param, input_shapes={"b": (1, 5, 3)}).samples[0]["y"].shape == (1, 5, 3)
    for lengths, cause in (((4, 5), "needs them equal"), ((0, 0), "no empty blobs")):
        with pytest.raises(bridge.UsageError, match=cause):
            bridge.run(param, inputs=[np.ones((1, length, 3), np.float32) for length in lengths])


def test_an_int32_blob_is_fed_as_integers(tmp_path):
    table = np.arange(12, dtype=np.float32).reshape(4, 3)
    layers = ["Input in0 0 1 in0", "Embed e 1 1 in0 out0 0=3 1=4 3=12"]
    ids = entry("ids", "in0", [1, "n"], dtype="int64", blob_dtype="int32")
    param = written(tmp_path, layers, [ids], entry("y", "out0", [1, "n", 3]), bytes(4) + table.tobytes())
    np.testing.assert_array_equal(bridge.run(param, inputs=np.array([[2, 1]])).samples[0]["y"], table[None, [2, 1]])


@pytest.mark.parametrize("given", [None, np.linspace(-1, 1, 2 * 64 * 96, dtype=np.float32).reshape(1, 2, 64, 96)])
def test_a_conversion_that_freezes_a_size_writes_nothing(tmp_path, monkeypatch, given):
    write = ParamWriter.write

    def freezing(self, *arguments):
        write(self, *arguments)
        self.path.write_text(self.path.read_text().replace("0=-1", f"0={64 * 96}"))

    source, _ = pair(tmp_path)
    check(source, "ncnn", inputs=given)
    monkeypatch.setattr(ParamWriter, "write", freezing)
    with pytest.raises(bridge.VerificationError, match=r"has the shape|cannot compute|crash"):
        bridge.convert(source, tmp_path / "frozen.param", inputs=given)
    assert not (tmp_path / "frozen.param").exists()


def test_the_first_step_of_a_cache_is_verified_and_runs(tmp_path):
    n = Network()
    n.op("Relu", n.op("Concat", n.input(1, 2, "past", 4), n.input(1, 2, "new", 4), axis=2))
    conversion = check(n.save(tmp_path), "ncnn")
    assert 0 in [sample[0].shape[2] for sample in conversion.report.tried[1]]
    first = [np.ones((1, 2, length, 4), np.float32) for length in (0, 3)]
    [y] = bridge.run(conversion.files[0], inputs=first).samples[0].values()
    np.testing.assert_array_equal(y, first[1], strict=True)
    assert check(n.save(tmp_path), "ncnn", inputs=first).report.samples > 2


def test_a_norm_is_not_tried_on_one_pixel(tmp_path):
    n = Network()
    n.op("InstanceNormalization", n.input(1, 2, "h", "w"), n.weights(2), np.zeros(2, np.float32))
    assert min(sizes(check(n.save(tmp_path), "ncnn").report)) == (2, 3)
