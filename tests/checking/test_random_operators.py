import onnx
import pytest

import bridge
from tests.harness import check
from tests.networks import Network


def noisy(folder, spread=1.0):
    n = Network()
    x = n.op("Identity", n.input(4, 8))
    first, second = (n.op("RandomNormalLike", x, scale=spread) for _ in range(2))
    noise = n.op("Mul", n.op("Sub", first, second), n.op("RandomUniform", shape=[8], seed=3.0))
    n.op("Add", n.op("Mul", x, n.op("Bernoulli", n.op("Sigmoid", x))), noise)
    return n.save(folder).rename(folder / f"noisy{spread}.onnx")


def test_a_random_model_is_verified_and_stays_random(tmp_path):
    conversion = check(noisy(tmp_path), "onnx", exact=True)
    assert any("fixed seeds" in note for note in conversion.notes)
    nodes = onnx.load(conversion.files[0]).graph.node
    assert [attribute.f for node in nodes for attribute in node.attribute if attribute.name == "seed"] == [3.0]


def test_other_noise_is_a_difference(tmp_path):
    report = bridge.verify(noisy(tmp_path), noisy(tmp_path, 1.1))
    assert report.legs[0].first_fault.operator == "RandomNormalLike"


@pytest.mark.parametrize("to", ["ncnn", "tosa"])
def test_targets_without_random_numbers_refuse(tmp_path, to):
    with pytest.raises(bridge.UnsupportedError, match="RandomNormalLike"):
        check(noisy(tmp_path), to)
