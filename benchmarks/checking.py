"""What verification costs in memory, and how its time grows. Needs Linux. See docs/performance.md."""

import argparse
import compileall
import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from benchmarks.conversion import BRIDGE, Command, package_folder
from tests.networks import Network

WIDTHS = (8, 16)


def resident_mib(process: int) -> float:
    """Of a process and all its descendants."""
    with contextlib.suppress(OSError):  # it has just ended
        pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
        children = (x for task in Path(f"/proc/{process}/task").glob("*/children") for x in task.read_text().split())
        return pages * 4096 / 2**20 + sum(resident_mib(int(child)) for child in children)
    return 0.0


def measure(command: Command, folder: Path, status: int) -> tuple[float, float]:
    """Seconds, and the peak of bridge and its runtimes together in MiB."""
    start, peak = time.perf_counter(), 0.0
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, resident_mib(process.pid))
        time.sleep(0.01)
    if process.returncode != status:
        sys.exit(f"{' '.join(map(str, command))} ended with {process.returncode}")
    return time.perf_counter() - start, peak


def denoiser(channels: int) -> Network:
    n = Network()
    x = n.input(1, 3, 720, 1280)
    for before, after in zip([3, *[channels] * 16], [*[channels] * 16, 3], strict=True):
        kernels = n.weights(after, before, 3, 3) * np.float32((2 / 3 / before) ** 0.5)
        x = n.op("Conv", x, kernels, n.weights(after) / 10, pads=[1] * 4)
        x = n.op("Relu", x) if after != 3 else x
    return n


def memory(folder: Path) -> None:
    for channels in WIDTHS:
        onnx.save(denoiser(channels).model(), folder / "net.onnx")
        convert = [BRIDGE, "convert", "net.onnx", "-o", "net.param", "--fp16"]
        for title, command in (("convert", convert), ("verify", [BRIDGE, "verify", "net.onnx", "net.param"])):
            seconds, peak = measure(command, folder, 0)
            print(
                f"17 convolutions of {channels} channels at 720p, {title}: {peak:.0f} MiB, {seconds:.0f} s", flush=True
            )


def outputs(count: int, is_wrong: bool) -> Network:
    n = Network()
    x = n.input(1, 32)
    for _ in range(count):
        n.op("Add", x, n.weights(32) + is_wrong)
    return n


def layers(count: int, is_wrong: bool) -> Network:
    n = Network()
    x = n.input(1, 32)
    for index in range(count):
        x = n.op("Add", x, n.weights(32) + (is_wrong and index == count // 2))
    return n


def growth(folder: Path) -> None:
    builders: list[Callable[[int, bool], Network]] = [outputs, layers]
    for build in builders:
        seconds = []
        for count in (1000, 4000):
            for is_wrong in (False, True):
                onnx.save(build(count, is_wrong).model(), folder / f"{is_wrong}.onnx")
            seconds.append(measure([BRIDGE, "verify", "False.onnx", "True.onnx"], folder, 1)[0])
        few, many = seconds
        print(f"4,000 {build.__name__} over 1,000: {many / few:.1f} ({many:.1f} s vs {few:.1f} s)", flush=True)


def main() -> None:
    suites = {"memory": memory, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=suites)
    suite = suites[parser.parse_args().suite]
    compileall.compile_dir(package_folder("bridge"), quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        suite(Path(folder))


if __name__ == "__main__":
    main()
