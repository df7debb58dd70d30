import numpy as np
import onnx
import pytest
from PIL import Image

import bridge
from bridge.checking.inputs.load import load_samples, save_samples
from bridge.errors import UsageError
from bridge.hub.tensors import Port
from bridge.hub.values import FLOAT32
from tests.networks import Network

IMAGE = Port("a/image:0", np.dtype(np.int8), (1, 2, 3), quantization=(0.5, -1))
COUNT = Port("count", np.dtype(np.int32), ())
QUANTIZED = np.arange(12, dtype=np.int8).reshape(2, 1, 2, 3)


def test_every_way_to_give_one_input(tmp_path):
    np.save(tmp_path / "stack.npy", QUANTIZED)
    np.save(tmp_path / "batch.npy", QUANTIZED[:, 0].astype(np.int64))
    np.savez(tmp_path / "real.npz", anything=(QUANTIZED + 1) * 0.5)
    np.savez(tmp_path / "mixed.npz", labels=[3, 4], quantized=QUANTIZED, floats=QUANTIZED * 1.0)
    (folder := tmp_path / "папка").mkdir()
    for index, sample in enumerate(QUANTIZED):
        with (folder / f"{index}.NPY").open("wb") as file:
            np.save(file, sample)
    for given in (*tmp_path.iterdir(), QUANTIZED, [QUANTIZED], {IMAGE.name: QUANTIZED}):
        found = np.array(load_samples(given, [IMAGE])[0])
        assert (found.dtype, found[:, 0].tolist()) == (np.int8, QUANTIZED.tolist()), given


def test_saved_samples_come_back(tmp_path):
    samples = [[image, np.array(7 + index, np.int32)] for index, image in enumerate(QUANTIZED)]
    save_samples(tmp_path / "saved.npz", [IMAGE, COUNT], samples)
    np.testing.assert_equal(load_samples(tmp_path / "saved.npz", [IMAGE, COUNT])[0], samples)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"x": QUANTIZED[0], "y": np.array(1.5)}, "name the arrays"),
        ([QUANTIZED[0].T, 1], r"is \[1, 2, 3\], and its array is \[3, 2, 1\]"),
        ([QUANTIZED[0], 1.5], "cannot hold"),
        ([QUANTIZED, [1, 2, 3]], "different numbers of samples"),
        ([QUANTIZED[0], "one"], "not numbers"),
        ("missing.npz", "cannot read"),
    ],
)
def test_inputs_that_do_not_fit_are_named(given, cause):
    with pytest.raises(UsageError, match=cause):
        load_samples(given, [IMAGE, COUNT])


def test_pickles_are_not_loaded(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(UsageError, match="plain numbers"):
        load_samples(tmp_path / "objects.npy", [COUNT])


def test_lists_of_samples():
    expected = [[image, np.array(index, np.int32)] for index, image in enumerate(QUANTIZED)]
    as_mappings = [{IMAGE.name: image, "count": count} for image, count in expected]
    for given in (expected, [tuple(each) for each in expected], as_mappings):
        np.testing.assert_equal(load_samples(given, [IMAGE, COUNT])[0], expected)
    ragged = [np.zeros((1, 3)), np.ones((1, 5))]
    np.testing.assert_equal(load_samples(ragged, [Port("x", FLOAT32, (1, None))])[0], [[x] for x in ragged])


@pytest.mark.parametrize("has_names", [True, False])
def test_onnx_test_data(tmp_path, has_names):
    ports = [Port(f"x{index}", FLOAT32, (2,)) for index in range(11)]
    for number in range(2):
        (folder := tmp_path / f"test_data_set_{number}").mkdir()
        for index, port in enumerate(ports):
            tensor = onnx.numpy_helper.from_array(np.float32([number, index]), port.name if has_names else None)
            onnx.save_tensor(tensor, folder / f"input_{index}.pb")
        onnx.save_tensor(tensor, folder / "output_0.pb")
    expected = [[[number, index] for index in range(11)] for number in range(2)]
    assert np.array(load_samples(tmp_path, ports)[0]).tolist() == expected
    assert np.array(load_samples(folder, ports)[0]).tolist() == expected[1:]


def test_an_onnx_tensor_reaches_no_other_file(tmp_path):
    tensor = onnx.numpy_helper.from_array(np.int32(1))
    onnx.external_data_helper.set_external_data(tensor, "secret")
    (tmp_path / "input_0.pb").write_bytes(tensor.SerializeToString())
    with pytest.raises(UsageError, match="another file"):
        load_samples(tmp_path, [COUNT])


PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


@pytest.mark.parametrize(
    ("port", "expected", "how"),
    [
        (
            Port("x", FLOAT32, (1, 3, 6, 8)),
            PIXELS.transpose(2, 0, 1)[None] / 255,
            "channels first, with values from 0 to 1",
        ),
        (Port("x", np.dtype(np.uint8), (None, None, None, 3)), PIXELS[None], "own size, channels last"),
        (Port("x", np.dtype(np.int8), (6, 8, 3), quantization=(0.5, 3)), PIXELS - 128.0, "from -128 to 127"),
    ],
)
def test_a_picture_is_fitted_to_the_input(tmp_path, port, expected, how):
    Image.fromarray(PIXELS).save(tmp_path / "фото 1.PNG")
    for given in (tmp_path, tmp_path / "фото 1.PNG", [tmp_path / "фото 1.PNG"], {"x": tmp_path / "фото 1.PNG"}):
        ((sample,),), (note,) = load_samples(given, [port])
        np.testing.assert_allclose(sample, expected, atol=1e-6)
        assert sample.dtype == port.dtype and how in note


def test_photos_as_cameras_and_scanners_save_them(tmp_path):
    port, ramp = Port("x", FLOAT32, (1, 1, 4, 8)), np.tile(np.linspace(0, 1, 32), (16, 1))
    turned = Image.fromarray((ramp * 255).astype(np.uint8)).rotate(90, expand=True).convert("CMYK")
    (exif := Image.Exif())[0x0112] = 6  # to be shown turned back
    turned.save(tmp_path / "a.jpg", exif=exif)
    Image.fromarray((ramp * 65535).astype(np.uint16)).save(tmp_path / "b.png")
    Image.fromarray((ramp * 255).astype(np.uint8)).convert("P").save(tmp_path / "c.png")
    samples, (note,) = load_samples(tmp_path, [port], (-1, 1))
    assert len(samples) == 3 and "grey, stretched to 8x4" in note
    for (sample,) in samples:
        np.testing.assert_allclose(sample[0, 0], 2 * ramp.reshape(4, 4, 8, 4).mean((1, 3)) - 1, atol=0.05)


def test_a_depth_map_keeps_its_16_bits(tmp_path):
    depths = np.arange(48, dtype=np.uint16).reshape(6, 8) * 1301
    Image.fromarray(depths).save(tmp_path / "depth.png")
    assert np.array_equal(load_samples(tmp_path, [Port("x", depths.dtype, (6, 8))])[0][0][0], depths)


def test_a_picture_is_the_same_for_a_model_and_its_signless_form(tmp_path):
    n = Network()
    n.op("Cast", n.input(6, 8, 3, dtype=np.uint8), to=onnx.TensorProto.FLOAT)
    Image.fromarray(PIXELS).save(picture := tmp_path / "a.png")
    converted = bridge.convert(n.save(tmp_path), tmp_path, to="tosa", verify=False).files[0]
    assert np.array_equal(*bridge.run(converted, inputs=picture).samples[0].values(), PIXELS)


def test_a_damaged_picture_is_named(tmp_path):
    (tmp_path / "cat.jpg").write_text("<html>")
    with pytest.raises(UsageError, match=r"cat\.jpg.*PNG or JPEG"):
        load_samples(tmp_path / "cat.jpg", [Port("x", FLOAT32, (1, 3, 6, 8))])


def test_channels_last_arrays_are_turned():
    ((sample,),), (note,) = load_samples(PIXELS, [Port("x", FLOAT32, (None, 3, None, None))])
    assert np.array_equal(sample[0], PIXELS.transpose(2, 0, 1)) and "turned channels first" in note


def test_floats_for_a_quantized_input_get_a_note():
    (note,) = load_samples(np.full((1, 2, 3), 255.0), [IMAGE])[1]
    assert "real values" in note and "outside its range, -63.5 to 64" in note
    assert "read as int8" in load_samples(QUANTIZED * 1.0, [Port("x", IMAGE.dtype, IMAGE.shape)])[1][0]
    assert load_samples(QUANTIZED, [IMAGE])[1] == []
