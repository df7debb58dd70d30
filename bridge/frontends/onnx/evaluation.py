"""Computes an operator whose operands are all constant."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from bridge.errors import InvalidModelError
from bridge.hub.folding import MAX_GROWTH, fold
from bridge.hub.inference import Result

# The hub's own folding lacks these, which shape arithmetic and masks use. ONNX's evaluator gets some others wrong.
_EVALUATED = {"CumSum", "Erf", "EyeLike", "GatherND", "MatMul", "NonZero", "ScatterND", "Sigmoid", "Split", "Trilu"}


def evaluate(
    schema: onnx.defs.OpSchema,
    arrays: Sequence[np.ndarray | None],
    attributes: Mapping[str, Any],
    results: Sequence[Result],
) -> list[np.ndarray] | None:
    """The operator's results, or None if it is better left to run with the model."""
    try:
        if schema.name in _EVALUATED:
            return _by_reference(schema, arrays, attributes, results)
        folded = fold(schema.name, arrays, attributes, results[0])
        return None if folded is None else [folded]
    except (IndexError, ValueError, ZeroDivisionError) as error:
        raise InvalidModelError(f"its constant operands do not fit: {error}") from error


def _by_reference(
    schema: onnx.defs.OpSchema,
    arrays: Sequence[np.ndarray | None],
    attributes: Mapping[str, Any],
    results: Sequence[Result],
) -> list[np.ndarray] | None:
    from onnx.reference import ReferenceEvaluator

    names = ["" if array is None else f"in{index}" for index, array in enumerate(arrays)]
    given = {name: array for name, array in zip(names, arrays, strict=True) if array is not None}
    largest = max(MAX_GROWTH, sum(array.size for array in given.values()))
    if any(math.prod(size or 1 for size in shape) > largest for _, shape in results):
        return None
    node = onnx.helper.make_node(schema.name, names, [f"out{i}" for i in range(len(results))], **attributes)
    found = ReferenceEvaluator(node, opsets={"": schema.since_version}).run(None, given)
    return [np.asarray(data, dtype) for data, (dtype, _) in zip(found, results, strict=True)]
