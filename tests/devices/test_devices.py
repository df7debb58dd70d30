"""ncnn files under ncnn's default options: on Arm, on Vulkan, and in the oldest release. Run with `make devices`."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import bridge
from bridge.checking.runtimes.base import encoded
from bridge.ncnn.manifest import Manifest
from tests.devices.models import MODELS
from tests.harness import MODELS as EXAMPLES
from tests.networks import Network

pytestmark = pytest.mark.skipif("BRIDGE_DEVICES" not in os.environ, reason="make devices sets the stand-ins up")


@pytest.fixture(scope="module", params=["arm", "vulkan", "2024"])
def on_device(request):
    """A function from a source and its inputs to the outputs on the device, and those of the source."""
    command = [Path(os.environ["BRIDGE_DEVICES"], f"python-{request.param}"), Path(__file__).with_name("device.py")]
    options = {"ncnn_version": "20240820"} if request.param == "2024" else {}

    def run(source, folder, inputs, **more):
        param, _, described = bridge.convert(source, folder, to="ncnn", **options, **{"verify": False} | more).files
        manifest = Manifest.load(described)
        np.savez(folder / "feed.npz", **{x.name: encoded(x, y) for x, y in zip(manifest.inputs, inputs, strict=True)})
        print(json.dumps([str(param), [blob.name for blob in manifest.outputs]]), file=process.stdin, flush=True)
        assert process.stdout.readline() == "done\n"
        blobs = np.load(folder / "results.npz").values()
        actual = [blob.port.decode(x) for blob, x in zip(manifest.outputs, blobs, strict=True)]
        return zip(actual, bridge.run(source, inputs=inputs).samples[0].values(), strict=True)

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield run


def assert_near(pairs):
    for index, (actual, expected) in enumerate(pairs):
        limit = 0.02 * np.abs(expected).max() if expected.dtype.kind == "f" else 0.01
        np.testing.assert_allclose(actual, expected.astype(np.float64), rtol=0, atol=limit, err_msg=f"output {index}")


@pytest.mark.parametrize("build", MODELS)
def test_a_model_is_right(on_device, tmp_path, build):
    inputs = build(n := Network())
    assert_near(on_device(n.save(tmp_path), tmp_path, inputs))


@pytest.mark.parametrize("name", ["digits_int8.tosa", "digits_int8.tflite"])
def test_an_int8_network_is_exact(on_device, tmp_path, name):
    assert_near(on_device(EXAMPLES / name, tmp_path, [np.load(EXAMPLES / "digits_samples.npz")["int8"][3]]))


def test_what_verification_saw_overflow_is_right(on_device, tmp_path):
    n = Network()
    large = n.op("MatMul", n.op("MatMul", n.input(4, 16), n.weights(16, 16) * 30), n.weights(16, 16) * 30)
    n.op("MatMul", n.op("LayerNormalization", large, n.weights(16)), n.weights(16, 8))
    assert_near(on_device(n.save(tmp_path), tmp_path, [n.weights(4, 16, low=0, high=255)], verify=True))
