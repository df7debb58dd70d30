"""How long a conversion takes and how much memory, whole process, beside a peer. See docs/performance.md."""

import argparse
import compileall
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

Command = Sequence[str | Path]
BRIDGE = Path(sys.executable).with_name("bridge")
HERE = Path(__file__).parent


class Race(NamedTuple):
    title: str
    measured: Command
    baseline: Command


def measure(command: Command, folder: Path) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in MiB. This process is small, since a child starts at its size."""
    start = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read().decode(errors='replace')[-2000:]}")
    return seconds, usage.ru_maxrss / 1024


def medians(runs: Sequence[tuple[float, float]]) -> list[float]:
    return [statistics.median(figures) for figures in zip(*runs, strict=True)]


def convert(source: str | Path, output: str, *flags: str) -> Command:
    return [BRIDGE, "convert", source, "-o", output, "--no-verify", *flags]


def package_folder(name: str) -> Path:
    if (found := importlib.util.find_spec(name)) is None or not found.submodule_search_locations:
        sys.exit(f"{name} is not installed")
    return Path(found.submodule_search_locations[0])


def peers(folder: Path, options: argparse.Namespace) -> Iterator[Race]:
    from bridge.tosa.tools import program

    measure([options.tensorflow, HERE / "make_resnet50.py", "net.tflite"], folder)
    measure(convert("net.tflite", "net.onnx", "--layout", "nchw"), folder)
    measure(convert("net.tflite", "net.tosa"), folder)
    tf2onnx = [
        options.tensorflow,
        "-m",
        "tf2onnx.convert",
        "--tflite",
        "net.tflite",
        "--opset",
        "17",
        "--output",
        "b.onnx",
    ]
    yield Race("TFLite to ONNX, over tf2onnx", convert("net.tflite", "a.onnx"), tf2onnx)
    pnnx = [package_folder("pnnx") / "pnnx", "net.onnx", "fp16=0"]
    for title in ("ONNX", "TFLite", "TOSA"):
        yield Race(f"{title} to ncnn, over pnnx from ONNX", convert(f"net.{title.lower()}", "a.param"), pnnx)
    translate = [program("tosa-translate") or "", "--deserialize", "net.tosa", "-o", "b.mlir"]
    yield Race("TOSA to MLIR, over tosa-translate", convert("net.tosa", "a.mlir"), translate)


def start(folder: Path, options: argparse.Namespace) -> Iterator[Race]:
    for flag in ("--help", "--version"):
        yield Race(f"{flag}, over a bare Python", [BRIDGE, flag], [sys.executable, "-c", "pass"])
    for model in sorted((HERE.parent / "models").glob("*.t*")):
        unchecked = convert(model, "a.param")
        yield Race(f"{model.name} to ncnn, verified over not", unchecked[:-1], unchecked)


def growth(folder: Path, options: argparse.Namespace) -> Iterator[Race]:
    for what, small, large in (("nodes", (2000, 8), (20000, 8)), ("weights", (48, 1450), (480, 1450))):
        for name, (nodes, width) in (("small", small), ("large", large)):
            measure([sys.executable, HERE / "make_chain.py", f"{name}.onnx", str(nodes), str(width)], folder)
            measure(convert(f"{name}.onnx", f"{name}.tosa"), folder)
        for source, output in (("onnx", "onnx"), ("onnx", "tosa"), ("tosa", "param"), ("tosa", "mlir")):
            commands = (convert(f"{name}.{source}", f"a.{output}") for name in ("large", "small"))
            yield Race(f"10 times the {what}, .{source} to .{output}", *commands)


SUITES = {"peers": peers, "start": start, "growth": growth}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--tensorflow", default=sys.executable, help="a Python with TensorFlow and tf2onnx")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    compileall.compile_dir(package_folder("bridge"), quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        for race in SUITES[options.suite](Path(folder), options):
            rounds = [[measure(each, Path(folder)) for each in race[1:]] for _ in range(options.rounds + 1)][1:]
            measured, baseline = map(medians, zip(*rounds, strict=True))
            sides = " vs ".join(f"{seconds:.2f} s, {memory:.0f} MiB" for seconds, memory in (measured, baseline))
            print(f"{race.title}: {measured[0] / baseline[0]:.2f} ({sides})", flush=True)


if __name__ == "__main__":
    main()
