"""How far float noise moves each value of a model, found by running a copy that adds noise in every operator.

    y = Sigmoid(Conv(x))    becomes    y = Sigmoid(Conv(x * (1 + 2e-6 * r))) + 2e-7 * r,    with r from -1 to 1

The noise crosses no rounding, comparison or pick: those read the tensors of a second copy, which has none.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx

from bridge.checking.half_precision import WEIGHTED
from bridge.checking.lineage import JUMPS
from bridge.checking.runtimes import onnx_edits
from bridge.checking.runtimes.base import Request, Run, Sample
from bridge.checking.runtimes.onnx import OnnxRunner
from bridge.checking.runtimes.worker import RunFailure
from bridge.checking.tolerance import Tolerance
from bridge.errors import UnsupportedError
from bridge.hub import kinds

_OF_A_RESULT = 2.0**-22
_OF_A_TERM = 2.0**-19  # each addition of a long sum rounds, and runtimes add in different orders
_OF_A_HALF = 2.0**-10
_SUMS = (WEIGHTED | kinds.REDUCTIONS) - kinds.SELECTING | frozenset(
    """AveragePool BatchNormalization CumSum DFT Einsum GlobalAveragePool GridSample GroupNormalization
    InstanceNormalization LRN LayerNormalization LpNormalization RMSNormalization Resize STFT""".split()  # noqa: SIM905
)
_RECURRENT = frozenset({"GRU", "LSTM", "RNN"})  # their third operand is weights too, and no bias
_LONG_SUMS = (kinds.REDUCTIONS - kinds.SELECTING) | {"AveragePool", "CumSum", "GlobalAveragePool"}
# Runtimes approximate these to a rounding of 1, however small the result.
_APPROXIMATED = frozenset(
    """Acos Acosh Asin Asinh Atan Atanh Celu Cos Elu Erf GRU Gelu HardSigmoid HardSwish LSTM Log LogSoftmax Mish RNN
    Selu Sigmoid Sin Sinh Softplus Tan Tanh""".split()  # noqa: SIM905
)
_EXACT = kinds.SELECTING | {"Abs", "Cast", "Neg", "Relu", "TopK", "Where"}
_FLOATS = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE


class NoiseModel:
    """Draws float noise in the reference. `open_hub` gives its hub in onnxruntime, when noise is first needed."""

    def __init__(self, open_hub: Callable[[], OnnxRunner] | None) -> None:
        self._open_hub = open_hub

    @functools.cached_property
    def _runner(self) -> OnnxRunner | None:
        try:
            return self._open_hub() if self._open_hub else None
        except UnsupportedError:
            return None

    def draws(self, samples: Sequence[Sample], request: Request, tolerance: Tolerance) -> Iterator[list[Run]]:
        """For one seed after another, how far noise moves each output and watched layer. It ends if the hub fails."""
        if (runner := self._runner) is None:
            return
        request = Request(
            [name for name in request.watch if name in runner.layers],
            [{name: x for name, x in each.items() if name in runner.layers} for each in request.pinned],
            with_outputs=request.with_outputs or runner.has_state,
        )
        if not runner.requested_names(request):
            return
        with contextlib.suppress(RunFailure):
            plain = runner.run(samples, request)
            if runner.has_state:
                request = replace(request, states=[runner.initial_states, *(run.states for run in plain[:-1])])
            for seed in itertools.count():
                edit = functools.partial(add_noise, tolerance=tolerance, seed=seed)
                yield list(map(_distances, plain, runner.run_apart(samples, request, edit)))


def _distances(plain: Run, noisy: Run) -> Run:
    return Run(
        list(map(_distance, plain.outputs, noisy.outputs)),
        {name: _distance(x, noisy.tensors[name]) for name, x in plain.tensors.items()},
        list(map(_distance, plain.states, noisy.states)),
    )


def _distance(plain: np.ndarray, noisy: np.ndarray) -> np.ndarray:
    precise = np.float64 if plain.dtype == np.float64 else np.float32
    with np.errstate(all="ignore"):
        distance = np.abs(np.atleast_1d(plain).astype(precise, copy=False) - noisy.astype(precise, copy=False))
    return np.nan_to_num(distance, copy=False, posinf=0)


def add_noise(graph: onnx.GraphProto, tolerance: Tolerance, seed: int) -> None:
    """Adds noise in each operator of a graph that states the type of every tensor. Noisy tensors keep the names."""
    writer, originals = _Writer(graph, tolerance, seed), list(graph.node)
    clean_names: dict[str, str] = {}
    for node in originals:
        floats = [] if writer.jumps(node) else [name for name in node.output if writer.is_float(name)]
        clean_names |= {name: f"{name}\x01clean" for name in floats}
        writer.add_copy(node, clean_names)
        if floats:
            writer.add_noisy(node, floats)
    del graph.node[:]
    graph.node.extend(writer.nodes)
    onnx_edits.end_at(graph, [value.name for value in graph.output])


class _Writer:
    def __init__(self, graph: onnx.GraphProto, tolerance: Tolerance, seed: int) -> None:
        described = (*graph.input, *graph.value_info, *graph.output)
        self.types = {value.name: value.type.tensor_type.elem_type for value in described}
        self.types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        self.nodes: list[onnx.NodeProto] = []
        # A coarser type rounds by about a tenth of its limit.
        self.least = 0.0 if tolerance.relative == Tolerance.relative else tolerance.relative / 10
        self.seed = seed
        self.half_weights = tolerance.half_weights

    def is_float(self, name: str) -> bool:
        return self.types.get(name) in _FLOATS

    def jumps(self, node: onnx.NodeProto) -> bool:
        """Whether `node` rounds, compares or picks, so that it must read the copy without noise.

        The values of TopK and MaxPool are continuous; like all integers, their indices come from that copy.
        """
        return any(each.op_type in JUMPS.keys() - {"TopK", "MaxPool"} for each in onnx_edits.all_nodes([node]))

    def add_copy(self, node: onnx.NodeProto, names: dict[str, str]) -> onnx.NodeProto:
        copy = onnx.NodeProto()
        copy.CopyFrom(node)
        copy.name, copy.output[:] = "", [names.get(name, name) for name in node.output]
        for reader in onnx_edits.all_nodes([copy]):
            reader.input[:] = [names.get(name, name) for name in reader.input]
        self.nodes.append(copy)
        return copy

    def add_noisy(self, node: onnx.NodeProto, floats: Collection[str]) -> None:
        operands = [self._term(node, index, name) for index, name in enumerate(node.input)]
        is_exact = node.op_type in _EXACT
        names = {name: f"{name}\x01plain" for name in node.output if name and not (is_exact and name in floats)}
        self.add_copy(node, names).input[:] = operands
        if is_exact:
            return
        for name in floats:
            amount = _OF_A_TERM if node.op_type in ("If", "Loop") else _OF_A_RESULT
            noisy = self._noisy(names[name], self.types[name], amount, is_absolute=node.op_type in _APPROXIMATED)
            if node.op_type in _LONG_SUMS and self.types[name] == onnx.TensorProto.FLOAT:
                noisy = self._drifted(noisy, node.input[0], is_running=node.op_type == "CumSum")
            self.nodes.append(onnx.helper.make_node("Identity", [noisy], [name]))

    def _drifted(self, total: str, terms: str, *, is_running: bool) -> str:
        """`total` with the noise of a long sum, which rounds at its own size once for each term."""
        count, results = (self._op("Cast", self._op("Size", x), to=onnx.TensorProto.FLOAT) for x in (terms, total))
        count = count if is_running else self._op("Div", count, results)
        drift = self._op("Mul", self._op("Sqrt", count), self._random(total, _OF_A_RESULT))
        return self._op("Add", total, self._op("Mul", total, drift))

    def _term(self, node: onnx.NodeProto, index: int, name: str) -> str:
        """The name of an operand, with noise if `node` sums it."""
        if node.op_type not in _SUMS or not self.is_float(name):
            return name
        is_weight = node.op_type in WEIGHTED and (index == 1 or (index == 2 and node.op_type in _RECURRENT))
        if self.half_weights and is_weight:
            return self._noisy(name, self.types[name], _OF_A_HALF, is_term=True)
        is_data = index == 0 or node.op_type == "GridSample"
        return self._noisy(name, self.types[name], _OF_A_TERM, is_term=True) if is_data else name

    def _noisy(
        self, name: str, element_type: int, amount: float, *, is_term: bool = False, is_absolute: bool = False
    ) -> str:
        amount = max(amount, self.least)
        is_narrow = element_type not in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
        x = self._op("Cast", name, to=onnx.TensorProto.FLOAT) if is_narrow else name
        change = self._op("Mul", x, self._random(x, amount))
        if is_absolute:
            change = self._op("Add", change, self._random(x, amount))
        noisy = self._op("Add", x, change)
        if not (is_term or is_absolute):  # whole results, such as those on a mask of 0 and 1, are exact in any runtime
            noisy = self._op("Where", self._op("Equal", x, self._op("Floor", x)), x, noisy)
        return self._op("Cast", noisy, to=element_type) if is_narrow else noisy

    def _random(self, like: str, amount: float) -> str:
        return self._op(
            "RandomUniformLike",
            like,
            low=-amount,
            high=amount,
            seed=float(7919 * (len(self.nodes) + 1009 * self.seed) % 2**24),
        )

    def _op(self, kind: str, *operands: str, **attributes: float) -> str:
        result = f"\x01noise{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, operands, [result], **attributes))  # type: ignore[arg-type]
        return result
