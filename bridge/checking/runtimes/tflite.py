"""TFLite in LiteRT, on its reference kernels."""

import dataclasses
import importlib.util
from collections.abc import Sequence

import numpy as np

from bridge.checking.runner import NotRunnable, Run, Runner, Sample, Tensors, versioned
from bridge.checking.runtimes.pruning import Step, needed
from bridge.checking.worker import Worker
from bridge.files import ModelFile
from bridge.frontends.tflite.tensors import is_quantized, port_of
from bridge.hub.model import Hub, Port
from bridge.options import Options
from bridge.tflite.graph import Operator, Signature, Subgraph, Tensor
from bridge.tflite.reading import read

# Where the reference kernels cannot serve: LiteRT's name for those that can, ours, and why.
_OTHER_KERNELS = {
    "Convolution2DTransposeBias": ("AUTO", "XNNPACK", "the reference kernels lack it"),
    "LOCAL_RESPONSE_NORMALIZATION": (
        "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
        "optimized kernels",
        "the reference kernel leaves a channel out of its window",
    ),
}
_CALLING = ("IF", "WHILE")


class LiteRtRunner(Runner):
    def __init__(self, file: ModelFile, hub: Hub, options: Options, worker: Worker) -> None:
        if importlib.util.find_spec("ai_edge_litert") is None:
            raise NotRunnable("LiteRT is not installed: pip install 'onnx-bridge[litert]'")
        model = read(file.data)
        signature = model.signature(options.signature)
        self._main = signature.subgraph
        self._kept: list[int] | None = None  # the indices of the operators to run, if not all
        if options.outputs is not None:
            self._main, self._kept = _ending_at(signature, hub.outputs)
        self._kernels, title = self._choose_kernels(
            [self._main if each is signature.subgraph else each for each in model.subgraphs]
        )
        self.runtime = f"{versioned('LiteRT', 'ai-edge-litert')}, {title}"
        self.inputs, self.outputs = _ports(self._main.inputs, hub.inputs), _ports(self._main.outputs, hub.outputs)
        self._inner = {tensor.name: tensor for op in self._main.operators for tensor in op.outputs if _can_show(tensor)}
        self.layers = {name: port_of(tensor, tensor.shape) for name, tensor in self._inner.items()}
        self._path, self._worker = file.path, worker

    def _choose_kernels(self, subgraphs: Sequence[Subgraph]) -> tuple[str, str]:
        operators = [operator for subgraph in subgraphs for operator in subgraph.operators]
        if any(map(_divides_wrongly, operators)):
            raise NotRunnable("LiteRT's quantized DIV shifts by over 31 bits for a small numerator, and gives noise")
        used = {operator.title for operator in operators}
        for name, (kernels, title, why) in _OTHER_KERNELS.items():
            if name not in used:
                continue
            if any(is_quantized(tensor) for subgraph in subgraphs for tensor in subgraph.tensors):
                raise NotRunnable(f"the model has {name}: {why}, and LiteRT's other kernels round in another way")
            self.caveat = f"LiteRT ran the model on its {title}, because of {name}: {why}"
            return kernels, title
        return "BUILTIN_REF", "reference kernels"

    def run(self, samples: Sequence[Sample], watch: Sequence[str] = ()) -> list[Run]:
        return self._run(samples, watch, [{}] * len(samples))

    def run_forced(self, samples: Sequence[Sample], given: Sequence[Tensors]) -> list[Run]:
        return self._run(samples, list(given[0]), given)

    def _run(self, samples: Sequence[Sample], watch: Sequence[str], given: Sequence[Tensors]) -> list[Run]:
        main, forced = self._main, [self._inner[name] for name in given[0]]
        detectors = [op for op in main.operators if op.title == "TFLite_Detection_PostProcess"]
        watched = [self._inner[name] for name in watch]
        wanted = list(dict.fromkeys([*main.outputs, *watched, *(t for op in detectors for t in op.outputs)]))
        feeds = [
            {
                t.index: np.array(x, t.type.dtype, order="C")
                for t, x in zip([*main.inputs, *forced], [*sample, *tensors.values()], strict=True)
            }
            for sample, tensors in zip(samples, given, strict=True)
        ]
        indices = [[tensor.index for tensor in tensors] for tensors in (wanted, forced)]
        job = str(self._path), self._kernels, main.index, self._kept, feeds, *indices
        runs = []
        for answer in self._worker.call("tflite", len(feeds), *job):
            values = dict(zip(wanted, answer, strict=True))
            for detector in detectors:
                _clear_unused_rows(detector, values)
            runs.append(Run([values[tensor] for tensor in main.outputs], {t.name: values[t] for t in watched}))
        return runs


def for_source(file: ModelFile, hub: Hub, options: Options, worker: Worker) -> Runner:
    return LiteRtRunner(file, hub, options, worker)


def _ports(tensors: Sequence[Tensor], like: Sequence[Port]) -> list[Port]:
    return [port_of(tensor, port.shape, port.name) for tensor, port in zip(tensors, like, strict=True)]


def _ending_at(signature: Signature, ports: Sequence[Port]) -> tuple[Subgraph, list[int]]:
    main = signature.subgraph
    named = {tensor.name: tensor for op in main.operators for tensor in op.outputs if _can_show(tensor)}
    named |= {signature.outputs.get(tensor.index) or tensor.name: tensor for tensor in main.outputs}
    if hidden := [port.name for port in ports if port.name not in named]:
        raise NotRunnable(f"LiteRT cannot show the tensor {hidden[0]!r}")
    outputs = [named[port.name] for port in ports]
    steps = [Step(op.inputs, op.outputs, has_effects=op.kind in _CALLING or not op.outputs) for op in main.operators]
    kept = needed(steps, outputs)
    return dataclasses.replace(main, outputs=outputs, operators=[main.operators[index] for index in kept]), kept


def _divides_wrongly(operator: Operator) -> bool:
    found = [t.quantization for t in (*operator.inputs, *operator.outputs) if t and t.quantization and is_quantized(t)]
    if operator.kind != "DIV" or len(found) != 3:
        return False
    x, y, result = (float(each.scale[0]) for each in found)
    return x < y * result * (2**14 if operator.outputs[0].type.name == "int16" else 2**6)


def _can_show(tensor: Tensor) -> bool:
    """LiteRT's Python API has no arrays of the other types."""
    return tensor.type.dtype is not None and tensor.type.dtype.kind in "biuf" and tensor.type.bits is None


def _clear_unused_rows(detector: Operator, values: dict[Tensor, np.ndarray]) -> None:
    """Past the last detection, LiteRT leaves whatever was in its memory."""
    from bridge.frontends.tflite.detection import Settings

    *tables, count = (values[tensor] for tensor in detector.outputs)
    settings = Settings.of(detector)
    for table in tables:
        table[:, int(count[0]) * (1 if settings.use_regular_nms else settings.max_classes_per_detection) :] = 0
