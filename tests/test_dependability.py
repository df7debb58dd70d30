"""Interruptions, full disks and hostile sizes, with the real program in a process of its own."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import bridge
from bridge.files import publish, staging
from tests.frontends.tflite.building import Graph
from tests.frontends.tosa.both import saved
from tests.harness import MODELS
from tests.networks import Network
from tests.tosa.graphs import Sketch

resource = pytest.importorskip("resource")

INTERRUPTIONS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
ENDLESS = """<ir_version: 10, opset_import: ["": 21]> g (float[2] x) => (float[2] y) <bool yes = {1}> {
    y = Loop("", yes, x) <body = b (int64 i, bool go, float[2] v) => (bool on, float[2] w) {
        on = Identity(go)  w = Sin(v) }> }"""


def start(folder, *words, limit=None, ignored=(), prelude=""):
    """In a process group of its own, with its temporary files beside `folder`. `prelude` is code that runs first."""

    def restrict():
        for number in INTERRUPTIONS:  # a background job inherits some of them ignored
            signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
        if limit:
            resource.setrlimit(limit[0], (limit[1], limit[1]))

    command = [sys.executable, "-c", f"{prelude}\nimport bridge.__main__", "convert", *map(str, words)]
    settings = {"cwd": folder, "env": os.environ | {"TMPDIR": str(folder.parent)}, "process_group": 0}
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restrict, **settings)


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
    assert not list(tmp_path.glob("bridge-*"))


@pytest.fixture
def endless(tmp_path):
    onnx.save(onnx.parser.parse_model(ENDLESS), tmp_path / "endless.onnx")
    return tmp_path / "endless.onnx"


def test_a_loop_that_never_ends_meets_the_time_limit(folder, endless):
    status, message = finish(start(folder, endless, "-o", "model.onnx", "--timeout", 2, "--samples", 1))
    assert status == 3 and "could not be checked" in message and "--timeout" in message


def wait_for_the_worker(process, folder):
    while process.poll() is None and not list(folder.parent.glob("bridge-*/log")):
        time.sleep(0.05)


def assert_interrupted(process):
    status, message = finish(process)
    assert message == "interrupted\n"
    assert status in (130, -signal.SIGINT)  # Python may end by the signal itself, which a shell shows as 130
    with pytest.raises(ProcessLookupError):  # no worker is left
        os.killpg(process.pid, 0)


@pytest.mark.parametrize("interruption", INTERRUPTIONS)
def test_an_interrupted_run_leaves_nothing(folder, endless, interruption):
    process = start(folder, endless, "-o", "model.onnx")
    wait_for_the_worker(process, folder)
    process.send_signal(interruption)
    assert_interrupted(process)


def test_a_hangup_is_ignored_under_nohup(folder, endless):
    process = start(folder, endless, "-o", "model.onnx", "--timeout", 1, "--samples", 1, ignored=[signal.SIGHUP])
    wait_for_the_worker(process, folder)
    process.send_signal(signal.SIGHUP)
    status, message = finish(process)
    assert status == 3 and "--timeout" in message


# Sends one SIGTERM in a chosen way, the first time that a chosen function is called or returns.
AMBUSH = """
import signal, sys, threading, time

def plainly():
    signal.raise_signal(signal.SIGTERM)

def in_a_finalizer():
    type("Dying", (), {{"__del__": lambda self: plainly()}})()

def swallowed():
    try:
        plainly()
    except KeyboardInterrupt:
        pass

def replaced():
    swallowed()
    raise ImportError("initialization failed")

def to_another_thread():  # by then the main thread waits for the worker
    threading.Timer(2, plainly).start()

def watch(frame, event, _):
    if (event, frame.f_code.co_qualname) == {moment!r}:
        sys.setprofile(None)
        {way}()

import bridge.checking.conversion, bridge.commands.convert
sys.setprofile(watch)
"""


@pytest.mark.parametrize(
    ("way", "moment"),
    [
        ("in_a_finalizer", ("call", "Worker.call")),
        ("swallowed", ("call", "Worker.call")),
        ("replaced", ("call", "Worker.call")),
        ("to_another_thread", ("call", "Worker.call")),
        ("plainly", ("return", "mkdtemp")),
        ("plainly", ("return", "Popen._execute_child")),
    ],
    ids=str,
)
def test_no_signal_is_lost(folder, endless, way, moment):
    assert_interrupted(start(folder, endless, "-o", "model.onnx", prelude=AMBUSH.format(way=way, moment=moment)))


@pytest.mark.parametrize(
    ("way", "moment"),
    [("plainly", ("call", "rmtree")), ("plainly", ("call", "Worker.__exit__")), ("swallowed", ("call", "publish"))],
    ids=str,
)
def test_a_signal_after_the_last_check_leaves_nothing(folder, tmp_path, way, moment):
    n = Network()
    n.op("Relu", n.input(4))
    prelude = AMBUSH.format(way=way, moment=moment)
    process = start(folder, n.save(tmp_path), "-o", "model.onnx", prelude=prelude)
    assert finish(process) == (130, "interrupted\n")


def test_writers_to_one_output_leave_the_files_of_one(tmp_path):
    names = ["model.ncnn.param", "model.ncnn.bin", "model.ncnn.json"]

    def write(text):
        with staging(tmp_path / names[0]) as staged:
            for name in names:
                (staged / name).write_text(text)
            publish([staged / name for name in names], tmp_path)

    with ThreadPoolExecutor(4) as pool:
        for _ in range(50):
            list(pool.map(write, "abcd"))
            assert sorted(path.name for path in tmp_path.iterdir()) == sorted(names)
            assert len({path.read_text() for path in tmp_path.iterdir()}) == 1


def test_an_older_output_comes_back_if_a_file_cannot_be_moved(folder):
    with pytest.raises(bridge.UsageError, match="cannot write"), staging(folder / "model.onnx") as staged:
        (staged / "model.onnx.data").write_text("newer")
        publish([staged / "model.onnx", staged / "model.onnx.data"], folder)


def test_a_path_object_in_sys_path_does_not_break_the_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, Path(tmp_path)])
    assert bridge.run(MODELS / "digits_float32.tflite").samples[0]["probabilities"].shape == (1, 10)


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


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_run_that_is_killed_leaves_no_runtime_spinning(tmp_path, endless, monkeypatch):
    def is_running(child):
        status = Path(f"/proc/{child}/stat")
        return status.exists() and status.read_text().rpartition(")")[2].split()[0] != "Z"

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    process = start(tmp_path, endless, "-o", "model.onnx")
    while not (children := Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()):
        time.sleep(0.05)
    while "onnxruntime" not in Path(f"/proc/{children[0]}/maps").read_text():
        time.sleep(0.05)
    process.kill()
    process.communicate()
    deadline = time.monotonic() + 60
    while is_running(children[0]) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(children[0])
