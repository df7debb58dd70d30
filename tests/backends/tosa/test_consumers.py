"""Vela and IREE take what bridge writes. Run with `make peers`; see docs/tosa-output.md."""

import numpy as np
import pytest

import bridge
from bridge.tosa import reading
from tests.programs import assert_runs_on_npu, models, run
from tests.tosa import arm

pytestmark = pytest.mark.peers


@models("BRIDGE_VELA_MODELS", "digits_int8.*")
@pytest.mark.parametrize("npu", [None, "ethos-u55", "ethos-u65", "ethos-u85"])
def test_vela_puts_every_operator_on_the_npu(model, npu, tmp_path):
    bridge.convert(model, tmp_path / "model.tosa", npu=npu, verify=False)
    assert_runs_on_npu(tmp_path / "model.tosa", npu or "ethos-u85")


@models("BRIDGE_IREE_MODELS", "digits_*.t*")
def test_iree_computes_what_the_reference_model_does(model, tmp_path):
    bridge.convert(model, tmp_path / "model.mlir", verify=False)
    device = "--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"
    run("iree-compile", "model.mlir", *device, "--iree-llvmcpu-target-cpu=generic", "-o", "model.vmfb", cwd=tmp_path)
    flatbuffer = bridge.convert(model, tmp_path / "model.tosa", verify=False).files[0].read_bytes()
    (port,) = reading.read(flatbuffer).main.inputs
    x = np.random.default_rng(0).uniform(0, 1 if port.dtype.is_float else 127, port.shape).astype(port.dtype.numpy)
    np.save(tmp_path / "x.npy", x)
    run("iree-run-module", "--module=model.vmfb", "--function=main", "--input=@x.npy", "--output=@y.npy", cwd=tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), arm.run_file(flatbuffer, [x], tmp_path)[0], 0, 1e-4)
