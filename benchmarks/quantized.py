"""How integer TOSA converts, over the same network from TFLite. See docs/performance.md."""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

import bridge
from benchmarks.latency import Load, converted_in_ncnn, race, random_inputs
from benchmarks.runtimes import in_onnxruntime

_COLUMNS = ("QDQ from TFLite, ms", "`qdq`", "`qdq`, nodes", "`exact`", "ncnn from TFLite, ms", "ncnn `float`")
_IS_RATIO = (False, True, True, True, False, True)

Row = list[float | None]


def _times(loads: Sequence[Load], options: argparse.Namespace) -> Row:
    """The milliseconds of the first model, and the time of each other over that.

    They race in pairs, since a much slower third would empty the caches for the model after it.
    """
    races = [race([loads[0], other], options.rounds, options.seconds) for other in loads[1:]]
    ratios = [float(np.median(times[:, 1] / times[:, 0])) for times in races]
    return [float(np.median(races[0][:, 0]) * 1e3), *ratios]


def _in_onnxruntime(tosa: Path, tflite: Path, folder: Path, options: argparse.Namespace) -> Row:
    conversions = [
        bridge.convert(model, folder / f"{index}.onnx", quant=quant, input_shapes=_shapes(tosa), verify=False)
        for index, (model, quant) in enumerate([(tflite, "qdq"), (tosa, "qdq"), (tosa, "exact")])
    ]
    loads = [functools.partial(in_onnxruntime, each.files[0], random_inputs(each.inputs)) for each in conversions]
    milliseconds, lifted, exact = _times(loads, options)
    nodes = [len(onnx.load(each.files[0]).graph.node) for each in conversions[:2]]
    return [milliseconds, lifted, nodes[1] / nodes[0], exact]


def _in_ncnn(tosa: Path, tflite: Path, folder: Path, options: argparse.Namespace) -> Row:
    convert = functools.partial(bridge.convert, quant="float", input_shapes=_shapes(tosa), verify=False)
    try:
        conversions = [convert(model, folder / f"{index}.ncnn.param") for index, model in enumerate([tflite, tosa])]
    except bridge.UnsupportedError:
        return [None, None]
    return _times([converted_in_ncnn(each) for each in conversions], options)


@functools.cache
def _shapes(tosa: Path) -> list[list[int]]:
    """Both files get these, since a TFLite file often leaves its batch open."""
    return [[size or 1 for size in port.shape] for port in bridge.inspect(tosa).inputs]


def _print(name: str, row: Row, missing: str) -> None:
    forms = (".2f" if is_ratio else ".3g" for is_ratio in _IS_RATIO)
    cells = [missing if x is None else format(x, form) for x, form in zip(row, forms, strict=True)]
    print(f"| {' | '.join([name, *cells])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized", description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", type=Path, metavar="TOSA TFLITE", help="pairs of files with the same quantized network")
    add("--rounds", type=int, default=6)
    add("--seconds", type=float, default=0.3, help="of each round")
    options = parser.parse_args()
    if len(options.models) % 2:
        parser.error("give a TFLite file after each TOSA file")
    print(f"| Network | {' | '.join(_COLUMNS)} |\n|---|{'---|' * len(_COLUMNS)}")
    rows = []
    for tosa, tflite in zip(options.models[::2], options.models[1::2], strict=True):
        with tempfile.TemporaryDirectory() as folder:
            pair = tosa, tflite, Path(folder), options
            rows.append(_in_onnxruntime(*pair) + _in_ncnn(*pair))
        _print(f"{tosa.parent.name}/{tosa.stem}", rows[-1], "refused")
    columns = ([x for x in column if x] for column in zip(*rows, strict=True))
    means = [
        statistics.geometric_mean(xs) if xs and mean else None for xs, mean in zip(columns, _IS_RATIO, strict=True)
    ]
    _print("geometric mean", means, "")


if __name__ == "__main__":
    main()
