"""ONNX files, and the hub itself, in onnxruntime."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx

from bridge.backends import onnx as backend
from bridge.checking.runner import Run, Runner, Sample, Tensors, carried, first_probes, ports_of, versioned
from bridge.checking.runtimes import onnx_edits
from bridge.checking.worker import RunFailure, Worker
from bridge.files import ModelFile
from bridge.hub.editing import marked_values, walk
from bridge.hub.model import Hub, Port, Probe, Written
from bridge.hub.values import dtype_of, origin_of
from bridge.options import Options


class OnnxRunner(Runner):
    def __init__(
        self, path: Path, hub: Hub, probes: Sequence[Probe], worker: Worker, *, optimize: bool, is_cut: bool = False
    ) -> None:
        self.runtime = versioned("onnxruntime", "onnxruntime")
        self.inputs, self.outputs = hub.inputs, hub.outputs
        self._states = [state.port for state in hub.states]
        self._input_types = [dtype_of(value) for value in hub.graph.inputs]
        self._probes = first_probes(probes)
        self.layers = ports_of(self._probes)
        self._path, self._worker, self._optimize = path, worker, optimize
        self._edits: list[Callable[[onnx.GraphProto], None]] = []
        if is_cut:
            names = [port.name for port in hub.outputs] + [f"{state.name}_out" for state in hub.states]
            self._edits.append(functools.partial(onnx_edits.end_at, names=names))
        if any(node.op_type in onnx_edits.RANDOM and "seed" not in node.attributes for node in walk(hub.graph)):
            self._edits.append(onnx_edits.fix_seeds)
            self.caveat = "the random operators ran with fixed seeds, which the model itself does not have"
        # Only for the source's own products: those that bridge makes must be right on any CPU.
        if any(origin_of(node).kind in onnx_edits.INTEGER_PRODUCTS for node in hub.graph):
            types = {probe.name: probe.dtype for probe in probes}
            self._edits.append(functools.partial(onnx_edits.match_signs, types=types))

    def run(self, samples: Sequence[Sample], watch: Sequence[str] = ()) -> list[Run]:
        return self._run(samples, watch, [{}] * len(samples))

    def run_forced(self, samples: Sequence[Sample], given: Sequence[Tensors]) -> list[Run]:
        return self._run(samples, list(given[0]), given)

    def _run(self, samples: Sequence[Sample], watch: Sequence[str], given: Sequence[Tensors]) -> list[Run]:
        model = onnx.load(self._path, "protobuf", load_external_data=False)
        for edit in self._edits:
            edit(model.graph)
        stored = {tensor.name for tensor in model.graph.initializer}
        names = [value.name for value in model.graph.input if value.name not in stored]
        outputs = [value.name for value in model.graph.output]
        wanted = list(dict.fromkeys([*outputs, *(self._probes[name].name for name in watch)]))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted[len(set(outputs)) :])
        stand_ins = onnx_edits.add_stand_ins(model.graph, [self._probes[name] for name in given[0]])
        feeds = [
            dict(zip(names, map(Port.encode, self.inputs, sample, self._input_types), strict=True))
            | {stand_ins[self._probes[name].name]: carried(self._probes[name], x) for name, x in tensors.items()}
            for sample, tensors in zip(samples, given, strict=True)
        ]
        # Fused 8-bit kernels round in their own way; the check is of what the file says.
        optimize = self._optimize and not any(node.op_type == "DequantizeLinear" for node in model.graph.node)
        source = model.SerializeToString() if watch or self._edits else str(self._path)
        del model
        if self._optimize and not (optimize or watch):  # it must still load as its users load it
            self._worker.call("onnx", 1, source, str(self._path.parent), True, [], wanted)
        answers = self._worker.call("onnx", len(samples), source, str(self._path.parent), optimize, feeds, wanted)
        return [self._decode(dict(zip(wanted, answer, strict=True)), outputs, watch) for answer in answers]

    def _decode(self, values: dict[str, np.ndarray], outputs: list[str], watch: Sequence[str]) -> Run:
        results = [port.decode(values[name]) for port, name in zip(self.outputs + self._states, outputs, strict=True)]
        return Run(results, {name: self.layers[name].decode(values[self._probes[name].name]) for name in watch})


def for_hub(hub: Hub, worker: Worker) -> Runner:
    written = backend.write(hub, worker.new_folder() / "hub.onnx", Options())
    return OnnxRunner(written.files[0], hub, written.probes, worker, optimize=False)


def for_source(file: ModelFile, hub: Hub, options: Options, worker: Worker) -> Runner:
    ports = (Port(mark.name, mark.dtype, mark.shape, mark.origin) for _, mark in marked_values(hub.graph))
    probes = [Probe(port, port.name, port.dtype, port.shape) for port in ports]
    return OnnxRunner(file.path, hub, probes, worker, optimize=False, is_cut=options.outputs is not None)


def for_written(written: Written, hub: Hub, worker: Worker) -> Runner:
    try:
        onnx.checker.check_model(written.files[0], full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise RunFailure(f"ONNX's checker rejects it: {error}") from error
    return OnnxRunner(written.files[0], hub, written.probes, worker, optimize=True)
