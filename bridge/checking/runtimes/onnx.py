"""ONNX files, and the hub itself, in onnxruntime."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx

from bridge.backends import onnx as backend
from bridge.checking.runner import Run, Runner, Sample, Tensors, carried, first_probes, ports_of, versioned
from bridge.checking.runtimes.pruning import Step, needed
from bridge.checking.worker import RunFailure, Worker
from bridge.files import ModelFile
from bridge.hub.editing import marked_values, walk
from bridge.hub.model import Hub, Port, Probe, Written
from bridge.hub.values import dtype_of
from bridge.options import Options

_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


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
        self._path, self._worker, self._optimize, self._is_cut = path, worker, optimize, is_cut
        self._is_random = any(node.op_type in _RANDOM and "seed" not in node.attributes for node in walk(hub.graph))
        if self._is_random:
            self.caveat = "the random operators ran with fixed seeds, which the model itself does not have"

    def run(self, samples: Sequence[Sample], watch: Sequence[str] = ()) -> list[Run]:
        return self._run(samples, watch, [{}] * len(samples))

    def run_forced(self, samples: Sequence[Sample], given: Sequence[Tensors]) -> list[Run]:
        return self._run(samples, list(given[0]), given)

    def _run(self, samples: Sequence[Sample], watch: Sequence[str], given: Sequence[Tensors]) -> list[Run]:
        model = onnx.load(self._path, "protobuf", load_external_data=False)
        if self._is_cut:
            _end_at(model.graph, [port.name for port in self.outputs])
        if self._is_random:
            _fix_seeds(model.graph)
        stored = {tensor.name for tensor in model.graph.initializer}
        names = [value.name for value in model.graph.input if value.name not in stored]
        outputs = [value.name for value in model.graph.output]
        wanted = list(dict.fromkeys([*outputs, *(self._probes[name].name for name in watch)]))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted[len(set(outputs)) :])
        stand_ins = _add_stand_ins(model.graph, [self._probes[name] for name in given[0]])
        feeds = [
            dict(zip(names, map(Port.encode, self.inputs, sample, self._input_types), strict=True))
            | {stand_ins[self._probes[name].name]: carried(self._probes[name], x) for name, x in tensors.items()}
            for sample, tensors in zip(samples, given, strict=True)
        ]
        # Fused 8-bit kernels round in their own way; the check is of what the file says.
        optimize = self._optimize and not any(node.op_type == "DequantizeLinear" for node in model.graph.node)
        source = model.SerializeToString() if watch or self._is_cut or self._is_random else str(self._path)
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


def _end_at(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    steps = [
        Step([name for each in _nodes([node]) for name in each.input], set(node.output) - {""}) for node in graph.node
    ]
    for index in sorted(set(range(len(steps))) - set(needed(steps, names)), reverse=True):
        del graph.node[index]
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)


def _fix_seeds(graph: onnx.GraphProto) -> None:
    """By their order, so that two forms of a model draw the same numbers."""
    for index, node in enumerate(node for node in _nodes(graph.node) if node.op_type in _RANDOM):
        if all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("seed", float(index + 1)))


def _add_stand_ins(graph: onnx.GraphProto, probes: Sequence[Probe]) -> dict[str, str]:
    """Makes the readers of each probe read a new input instead, and returns the names of those."""
    stand_ins = {probe.name: f"{probe.name}\x01given" for probe in probes}
    for node in _nodes(graph.node):
        node.input[:] = [stand_ins.get(name, name) for name in node.input]
    for probe in probes:
        code = onnx.helper.np_dtype_to_tensor_dtype(probe.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(stand_ins[probe.name], code, probe.shape))
    return stand_ins


def _nodes(outer: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those in their branches and bodies."""
    for node in outer:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes(attribute.g.node)
