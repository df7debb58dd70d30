"""TOSA in Arm's reference model, which runs as a program of its own."""

import dataclasses
import json
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from bridge.checking.runner import NotRunnable, Run, Runner, Sample, Tensors, carried, first_probes, ports_of, versioned
from bridge.checking.runtimes.pruning import Step, needed
from bridge.checking.worker import RunFailure, RunTimeout, Worker
from bridge.files import ModelFile, open_model
from bridge.hub.model import Hub, Port, Probe, Written
from bridge.options import Options
from bridge.tosa import binary, tools
from bridge.tosa.fixing import fix_shapes
from bridge.tosa.graph import Block, DType, Graph, Tensor
from bridge.tosa.levels import HIGHEST_RANK
from bridge.tosa.reading import read
from bridge.tosa.writing import write_flatbuffer

_UNDEFINED = "TOSA leaves the result undefined for these inputs; give real ones with --inputs or --input-range"


def call_tool(name: str, arguments: Sequence[object], folder: Path, timeout: float) -> None:
    if (program := tools.program(name)) is None:
        raise NotRunnable(f"Arm's tools are not installed: {tools.INSTALL}")
    try:
        # With an empty PATH it finds no debugger to start when it fails.
        done = subprocess.run(
            [program, *map(str, arguments)], cwd=folder, env={"PATH": ""}, capture_output=True, timeout=timeout
        )
    except subprocess.TimeoutExpired as error:
        raise RunTimeout(timeout) from error
    if done.returncode:
        lines = (done.stderr + done.stdout).decode(errors="replace").strip().splitlines()
        cause = next((line for line in lines if "error" in line.lower() or "REQUIRE" in line), "".join(lines[-1:]))
        cause = " ".join(cause.split())[:400] or f"{name} ended with status {done.returncode}"
        raise RunFailure(f"{cause}; {_UNDEFINED}" if "REQUIRE" in cause else cause)


class TosaRunner(Runner):
    """Runs `file` as it is where it can. To fix shapes or to look inside, it prints `graph` anew."""

    def __init__(
        self, graph: Graph, file: Path | None, hub: Hub, worker: Worker, probes: Sequence[Probe] | None = None
    ) -> None:
        if tools.program("tosa_reference_model") is None:
            raise NotRunnable(f"Arm's reference model is not installed: {tools.INSTALL}")
        for op in graph.main.all_operators():
            if op.kind == "CUSTOM":
                raise NotRunnable("no runtime here knows its CUSTOM operators")
            if any(len(tensor.shape) > HIGHEST_RANK for tensor in (*op.inputs, *op.outputs)):
                raise NotRunnable(f"Arm's reference model takes at most {HIGHEST_RANK} axes, and {op} has more")
        self.runtime = versioned("Arm's reference model", "tosa-tools")
        self.inputs, self.outputs = hub.inputs, hub.outputs
        self._tensors = {tensor.name: tensor for op in graph.main.operators for tensor in op.outputs}
        self._probes = first_probes(_own_probes(self._tensors) if probes is None else probes)
        self.layers = ports_of(self._probes)
        self._graph, self._file, self._worker = graph, file, worker
        # A written file stores each of the hub's states once, in their order.
        writes = [op for op in graph.main.operators if op.kind == "VARIABLE_WRITE" and probes is not None]
        self._states = [graph.variables[op.attributes["name"]] for op in writes]

    def run(self, samples: Sequence[Sample], watch: Sequence[str] = ()) -> list[Run]:
        return [self._run(sample, watch, {}) for sample in samples]

    def run_forced(self, samples: Sequence[Sample], given: Sequence[Tensors]) -> list[Run]:
        return [self._run(sample, list(tensors), tensors) for sample, tensors in zip(samples, given, strict=True)]

    def _run(self, sample: Sample, watch: Sequence[str], given: Tensors) -> Run:
        folder, graph, file = self._worker.new_folder(), self._graph, self._file
        feed = [port.encode(x, port.carried_dtype) for port, x in zip(self.inputs, sample, strict=True)]
        if any(None in tensor.shape for tensor in (*graph.main.inputs, *graph.main.outputs)):
            fix_shapes(graph, [x.shape for x in feed])
            file = self._file = None
        watched = [self._tensors[self._probes[name].name] for name in watch]
        stand_ins = {tensor: dataclasses.replace(tensor, name=f"{tensor.name}\x01given") for tensor in watched if given}
        main = _opened(graph.main, watched, stand_ins)
        values = dict(zip(graph.main.inputs, feed, strict=True))
        values |= {
            new: carried(self._probes[name], given[name]) for name, new in zip(given, stand_ins.values(), strict=True)
        }
        if file is None or watch:
            with (file := folder / "model.tosa").open("wb") as stream:
                write_flatbuffer(dataclasses.replace(graph, main=main), stream)
        results = self._execute(file, main, values, folder)
        outputs = [port.decode(results[tensor]) for port, tensor in zip(self.outputs, graph.main.outputs, strict=True)]
        outputs += [results[state] for state in self._states]
        return Run(
            outputs, {name: self.layers[name].decode(results[t]) for name, t in zip(watch, watched, strict=True)}
        )

    def _execute(
        self, file: Path, main: Block, values: Mapping[Tensor, np.ndarray], folder: Path
    ) -> dict[Tensor, np.ndarray]:
        # It takes the folder of the job for that of the model, even where the model's path is absolute.
        if file.parent != folder:
            (folder / "model.tosa").symlink_to(file.resolve())
        job: dict[str, object] = {"tosa_file": "model.tosa"}
        for key, tensors in (("ifm", main.inputs), ("ofm", main.outputs)):
            job[f"{key}_name"] = [tensor.name for tensor in tensors]
            job[f"{key}_file"] = [f"{key}{index}.npy" for index in range(len(tensors))]
        if self._states:
            job["variable_name"] = _variable_tensors(file, self._states)
            job["variable_file"] = [f"ofm{len(main.outputs) + index}.npy" for index in range(len(self._states))]
        for index, tensor in enumerate(main.inputs):
            array = values[tensor].astype(tensor.dtype.numpy)
            np.save(folder / f"ifm{index}.npy", array.view(np.uint8) if tensor.dtype is DType.FP8E5M2 else array)
        (folder / "job.json").write_text(json.dumps(job))
        arguments = "--test_desc", folder / "job.json", "--tosa_level", "NONE"
        call_tool("tosa_reference_model", arguments, folder, self._worker.timeout)
        results = {}
        for index, tensor in enumerate([*main.outputs, *self._states]):
            if not (path := folder / f"ofm{index}.npy").exists():
                raise RunFailure(f"it did not compute {tensor.name!r}")
            results[tensor] = np.load(path).view(tensor.dtype.numpy).reshape([size or 0 for size in tensor.shape])
        return results


def for_source(file: ModelFile, hub: Hub, options: Options, worker: Worker) -> Runner:
    graph = read(file.data)
    is_current = not graph.upgraded and binary.recognises(file.data)
    if options.outputs is None:
        runner = TosaRunner(graph, file.path if is_current else None, hub, worker)
    else:
        runner = TosaRunner(ending_at(graph, hub.outputs), None, hub, worker)
    if graph.upgraded:
        runner.caveat = f"Arm's reference model reads no TOSA {graph.version}, so it ran bridge's own upgrade to 1.0"
    elif not is_current:
        runner.caveat = "Arm's reference model ran the JSON file as bridge read it"
    return runner


def for_written(written: Written, hub: Hub, worker: Worker) -> Runner:
    file = written.files[0]
    graph = read(open_model(file).data)
    if file.suffix.lower() == ".json":
        folder = worker.new_folder()
        (folder / "model.json").symlink_to(file.resolve())
        call_tool("flatc", ["--binary", tools.schema(), "model.json"], folder, worker.timeout)
        file = folder / "model.tosa"
    return TosaRunner(graph, file, hub, worker, written.probes)


def ending_at(graph: Graph, ports: Sequence[Port]) -> Graph:
    main = graph.main
    named = {t.name: t for t in (*(t for op in main.operators for t in op.outputs), *main.outputs)}
    outputs = [named[port.name] for port in ports]
    steps = [Step(op.inputs, op.outputs, has_effects=bool(op.blocks or not op.outputs)) for op in main.operators]
    operators = [main.operators[index] for index in needed(steps, outputs)]
    return dataclasses.replace(graph, main=Block(main.name, main.inputs, outputs, operators))


def _variable_tensors(file: Path, variables: Sequence[Tensor]) -> list[str]:
    """The reference model knows a variable by the name of the tensor that stands for it in the main block."""
    blocks = (block for region in binary.decode(open_model(file).data)[1]["regions"] for block in region["blocks"])
    tensors = next(block for block in blocks if block["name"] == "main")["tensors"]
    names = {tensor["variable_name"]: tensor["name"] for tensor in tensors if tensor["variable"]}
    return [names[variable.name] for variable in variables]


def _own_probes(tensors: Mapping[str, Tensor]) -> list[Probe]:
    kept = ((name, t.dtype.numpy, t.shape) for name, t in tensors.items() if t.dtype is not DType.SHAPE)
    return [Probe(Port(name, dtype, shape), name, dtype, shape) for name, dtype, shape in kept]


def _opened(main: Block, watched: Sequence[Tensor], stand_ins: Mapping[Tensor, Tensor]) -> Block:
    """`main` with more outputs, and with new inputs that its operators read in the place of some tensors."""
    if not watched:
        return main
    operators = [dataclasses.replace(op, inputs=[stand_ins.get(t, t) for t in op.inputs]) for op in main.operators]
    used = {tensor for op in operators for tensor in op.inputs}
    inputs = [*main.inputs, *filter(used.__contains__, stand_ins.values())]
    return Block(main.name, inputs, list(dict.fromkeys([*main.outputs, *watched])), operators)
