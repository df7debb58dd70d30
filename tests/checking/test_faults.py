"""Verification must fail on a file that is wrong."""

import numpy as np
import pytest

import bridge
from bridge.backends import ncnn as backend
from tests.harness import MODELS


@pytest.fixture
def damaged_weights(monkeypatch):
    """Overwrites a stretch in the middle of the .bin file, once it is written."""
    write = backend.write_weights

    def write_and_damage(net, path, *, fp16):
        rounded = write(net, path, fp16=fp16)
        data = np.fromfile(path, np.uint8)
        data[data.size // 2 // 4 * 4 :][:256] = 0
        data.tofile(path)
        return rounded

    monkeypatch.setattr(backend, "write_weights", write_and_damage)


@pytest.mark.usefixtures("damaged_weights")
@pytest.mark.parametrize(
    ("model", "options"),
    [("float32", {}), ("float32", {"fp16": True}), ("int8", {}), ("int8", {"quant": "float"})],
)
def test_a_damaged_bin_file_fails_and_the_older_output_stays(tmp_path, model, options):
    (output := tmp_path / "digits.ncnn.param").write_text("older")
    with pytest.raises(bridge.VerificationError, match=r"first goes wrong at (CLAMP|CONV2D|RESCALE)"):
        bridge.convert(MODELS / f"digits_{model}.tosa", output, **options)
    assert list(tmp_path.iterdir()) == [output]
    assert output.read_text() == "older"


@pytest.mark.usefixtures("damaged_weights")
def test_failed_files_can_be_kept_apart(tmp_path):
    with pytest.raises(bridge.VerificationError, match="kept in"):
        bridge.convert(MODELS / "digits_int8.tosa", tmp_path / "digits.ncnn.param", keep_failed=True)
    assert [path.name for path in tmp_path.iterdir()] == ["digits.ncnn.param.failed"]
    assert len(list(tmp_path.glob("*/digits.ncnn.*"))) == 3
