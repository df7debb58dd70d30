"""Interruptions, full disks and hostile sizes, with the real program in a process of its own."""

import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

from tests.frontends.tosa.both import saved
from tests.harness import MODELS
from tests.networks import Network
from tests.tflite.building import Graph
from tests.tosa.graphs import Sketch

resource = pytest.importorskip("resource")

ENDLESS = """<ir_version: 10, opset_import: ["": 21]> g (float[2] x) => (float[2] y) <bool yes = {1}> {
    y = Loop("", yes, x) <body = b (int64 i, bool go, float[2] v) => (bool on, float[2] w) {
        on = Identity(go)  w = Sin(v) }> }"""


def start(folder, *words, limit=None):
    def restrict():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job inherits it ignored
        if limit:
            resource.setrlimit(limit[0], (limit[1], limit[1]))

    command = [sys.executable, "-m", "bridge", "convert", *map(str, words)]
    return subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True, preexec_fn=restrict)


def finish(process):
    message = process.communicate(timeout=120)[1]
    assert "Traceback" not in message
    return process.returncode, message


@pytest.fixture
def folder(tmp_path):
    """It holds an older output, and must hold just that afterwards."""
    (place := tmp_path / "out").mkdir()
    (place / "model.onnx").write_text("older")
    yield place
    assert {path.name: path.read_text() for path in place.iterdir()} == {"model.onnx": "older"}


@pytest.fixture
def endless(tmp_path):
    onnx.save(onnx.parser.parse_model(ENDLESS), tmp_path / "endless.onnx")
    return tmp_path / "endless.onnx"


def test_a_loop_that_never_ends_meets_the_time_limit(folder, endless):
    status, message = finish(start(folder, endless, "-o", "model.onnx", "--timeout", 2, "--samples", 1))
    assert status == 3 and "could not be checked" in message and "--timeout" in message


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing(folder, endless, interruption):
    process = start(folder, endless, "-o", "model.onnx")
    while process.poll() is None and not list(folder.glob(".bridge-*/model.onnx")):
        time.sleep(0.05)
    process.send_signal(interruption)
    status, message = finish(process)
    assert message == "interrupted\n"
    assert status in (130, -signal.SIGINT)  # Python may end by the signal itself, which a shell shows as 130


@pytest.mark.parametrize("name", ["model.onnx", "model.param", "model.tosa", "model.mlir"])
def test_a_full_disk_leaves_nothing(folder, name):
    process = start(folder, MODELS / "digits_float32.tosa", "-o", name, limit=(resource.RLIMIT_FSIZE, 4096))
    status, message = finish(process)
    assert status == 2 and f"cannot write {name}: File too large" in message


def test_a_folder_that_cannot_be_written_is_named(folder):
    status, message = finish(start(folder, MODELS / "digits_float32.tosa", "-o", "model.onnx/model.onnx"))
    assert status == 2 and "cannot write model.onnx/model.onnx" in message


def huge_onnx(folder):
    n = Network()
    n.op("Add", n.input(1), n.op("ConstantOfShape", [2**20, 2**20]))
    return n.save(folder)


def huge_tosa(folder):
    s = Sketch()
    s.op("ABS", s.input("fp32", 2**20, 2**20))
    return saved(s.graph(), folder)


def huge_tflite(folder):
    g = Graph()
    g.op("ADD", [g.input([1]), g.op("FILL", [[2**20, 2**20], g.constant(np.float32(1), "float32")], dtype="float32")])
    return g.save(folder)


def many_folds(folder):
    n = Network()
    x = n.op("ConstantOfShape", [2**22])
    for _ in range(400):
        x = n.op("Add", x, 1.0)
    n.op("Add", n.input(1), x)
    return n.save(folder)


def huge_splat(folder):
    kind = "tensor<40000x40000xf32>"
    text = f'%0 = "tosa.const"() <{{values = dense<1.0> : {kind}}}> : () -> {kind}\nreturn %0 : {kind}'
    (folder / "huge.mlir").write_text(f"func.func @main() -> {kind} {{\n{text}\n}}")
    return folder / "huge.mlir"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize("build", [huge_onnx, huge_tosa, huge_tflite, huge_splat, many_folds])
def test_a_tiny_file_with_a_huge_tensor_is_refused_under_a_memory_cap(folder, tmp_path, build):
    status, message = finish(start(folder, build(tmp_path), "-o", "model.onnx", limit=(resource.RLIMIT_DATA, 2**31)))
    assert status == 3 and "limit" in message


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_check_that_runs_out_of_memory_says_so(folder, tmp_path):
    n = Network()
    n.op("ReduceMax", n.op("Add", n.input(30000, 1), n.input(1, 30000)))
    status, message = finish(start(folder, n.save(tmp_path), "-o", "model.onnx", limit=(resource.RLIMIT_DATA, 2**31)))
    assert status == 3 and "could not be checked: there is not enough memory" in message
