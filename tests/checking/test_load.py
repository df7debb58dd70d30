import numpy as np
import pytest

from bridge.checking.inputs.load import load_samples, save_samples
from bridge.errors import UsageError
from bridge.hub.model import Port

IMAGE = Port("a/image:0", np.dtype(np.int8), (1, 2, 3), quantization=(0.5, -1))
COUNT = Port("count", np.dtype(np.int32), ())
CODES = np.arange(12, dtype=np.int8).reshape(2, 1, 2, 3)


def test_every_way_to_give_one_input(tmp_path):
    np.save(tmp_path / "stack.npy", CODES)
    np.save(tmp_path / "batch.npy", CODES[:, 0].astype(np.int64))
    np.savez(tmp_path / "real.npz", anything=(CODES + 1) * 0.5)
    np.savez(tmp_path / "mixed.npz", labels=[3, 4], codes=CODES, floats=CODES * 1.0)
    (folder := tmp_path / "папка").mkdir()
    for index, sample in enumerate(CODES):
        with (folder / f"{index}.NPY").open("wb") as file:
            np.save(file, sample)
    for given in (*tmp_path.iterdir(), CODES, [CODES], {IMAGE.name: CODES}):
        found = np.array(load_samples(given, [IMAGE])[0])
        assert (found.dtype, found[:, 0].tolist()) == (np.int8, CODES.tolist()), given


def test_saved_samples_come_back(tmp_path):
    samples = [[codes, np.array(7 + index, np.int32)] for index, codes in enumerate(CODES)]
    save_samples(tmp_path / "saved.npz", [IMAGE, COUNT], samples)
    np.testing.assert_equal(load_samples(tmp_path / "saved.npz", [IMAGE, COUNT])[0], samples)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"x": CODES[0], "y": np.array(1.5)}, "name the arrays"),
        ([CODES[0].T, 1], r"is \[1, 2, 3\], and its array is \[3, 2, 1\]"),
        ([CODES[0], 1.5], "cannot hold"),
        ([CODES, [1, 2, 3]], "different numbers of samples"),
        ([CODES[0], "one"], "not numbers"),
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
