"""Finds the inner tensors that two models share, by their values: names, layouts and units may all differ.

TFLite's int8 `conv_1` [1, 8, 8, 4] and ncnn's float blob `17` [4, 8, 8] have the same size. Read channels first, `17`
correlates with `conv_1` better than with any other tensor, and the other way round, so they match. Then the scale and
the zero point that bring their values together are picked from those that the two files state.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bridge.checking.alignment.interface import Perm
from bridge.checking.alignment.sketches import Shape, Sketch, perms_for
from bridge.checking.tolerance import without_masks
from bridge.hub.tensors import Port
from bridge.hub.values import is_float

_FEWEST_VALUES = 16  # fewer correlate by chance
_FEWEST_TO_FIT = 64  # from fewer, drift bends a scale so far that the next layer seems wrong
_ROUNDING_NOISE = 0.4  # steps, root mean square
_SCALE_MISFIT = 3  # beyond it, the candidate's tensor is an earlier stage, such as the sum of a mean
_FARTHEST = 0.6  # as the sine of the angle between two tensors
_NEAR_TIE = 1.05  # times the distance of the nearest; among those, the name and the type decide
_ANGLE_NOISE = 1e-6
# So that time stays linear: tensors of one shape are taken a block at a time, and each keeps only its nearest.
_BLOCK, _MOST_NEIGHBOURS = 256, 8

Scores = dict[str, tuple[float, Perm]]  # for tensors of the candidate: how far, and in which layout


@dataclass(frozen=True)
class Match:
    name: str  # of the candidate's tensor
    port: Port  # the reference's tensor, and how the candidate's encodes it
    dtype: np.dtype  # of the candidate's tensor
    shapes: Sequence[Shape]  # of the reference's, in each sample
    own_shapes: Sequence[Shape]  # of the candidate's
    is_fitted: bool  # the scale comes from the values, so it is only nearly right
    is_plausible: bool  # the two have about the same spread in these units
    is_sure: bool = False  # both the names and the values agree


def match_tensors(expected: Mapping[str, Sketch], actual: Mapping[str, Sketch]) -> dict[str, Match]:
    """For the reference's tensors, in their order. Two match if each is the other's nearest, or by name."""
    scores = _scores(expected, actual)
    nearest: dict[str, float] = {}
    for other, (distance, _) in (item for each in scores.values() for item in each.items()):
        nearest[other] = min(distance, nearest.get(other, _FARTHEST))
    is_whole = {other: _is_whole(actual[other]) for other in nearest}

    def read(name: str, other: str) -> Match:
        return _in_units(expected[name], actual[other], scores[name][other][1])

    matches: dict[str, Match] = {}
    taken: set[str] = set()
    for name, options in scores.items():
        best = min((distance for distance, _ in options.values()), default=_FARTHEST)
        # Once errors have spread, a tensor before its rounding is the nearer one, but it has not been clamped yet.
        spread = max(np.concatenate(_own_values(expected[name])).std(dtype=np.float64), 1) if options else 1
        rounding = 0 if is_float(expected[name].port.dtype) else _ROUNDING_NOISE / spread
        margins = {other: _ANGLE_NOISE + rounding * is_whole[other] for other in options}
        near = [
            read(name, other)
            for other, (distance, _) in options.items()
            if distance < min(_FARTHEST, _NEAR_TIE * min(best, nearest[other]) + margins[other])
        ]
        near = [match for match in near if match.is_plausible]
        near.sort(key=lambda match: (not _is_namesake(name, match.name), match.is_fitted, not is_whole[match.name]))
        if near and near[0].name not in taken:  # else this tensor is a copy of an earlier one
            matches[name] = replace(near[0], is_sure=_is_namesake(name, near[0].name))
            taken.add(near[0].name)
    for name, options in scores.items():
        for other in options:
            if name not in matches and other not in taken and _is_namesake(name, other):
                match = read(name, other)
                if match.is_plausible or not match.is_fitted:
                    matches[name] = match
                    taken.add(other)
    return {name: matches[name] for name in expected if name in matches}


def _scores(expected: Mapping[str, Sketch], actual: Mapping[str, Sketch]) -> dict[str, Scores]:
    """For each tensor of the reference, those of the candidate that are nearest or have its name."""
    by_size, by_shape, by_name = defaultdict(list), defaultdict(list), defaultdict(list)
    for other, sketch in actual.items():
        by_size[sketch.sizes].append(other)
        by_name[sketch.sizes, _plain_name(other)].append(other)
    for name, sketch in expected.items():
        by_shape[tuple(sketch.shapes)].append(name)
    scores: dict[str, Scores] = {name: {} for name in expected}
    for names in by_shape.values():
        sizes = expected[names[0]].sizes
        others = by_size[sizes] if sum(sizes) else []
        for start in range(0, len(names) if others else 0, _BLOCK):
            block = names[start : start + _BLOCK]
            namesakes = {k: [x for x in by_name[sizes, _plain_name(k)] if _is_namesake(k, x)] for k in block}
            # Both models compute in about the same order.
            first, last = (max(edge * len(others) // len(names), 0) for edge in (start - _BLOCK, start + 2 * _BLOCK))
            window = list(dict.fromkeys([*others[first:last], *(x for each in namesakes.values() for x in each)]))
            distances, perms = _distances([expected[name] for name in block], [actual[other] for other in window])
            columns = {other: column for column, other in enumerate(window)}
            for row, name in enumerate(block):
                nearest = np.argsort(distances[row], kind="stable")[:_MOST_NEIGHBOURS]
                kept = {*nearest[distances[row, nearest] < _FARTHEST], *(columns[x] for x in namesakes[name])}
                scores[name] = {window[k]: (float(distances[row, k]), perms(row, k)) for k in sorted(kept)}
    return scores


def _plain_name(name: str) -> str:
    return re.sub(r"[^0-9A-Za-z]", "_", name)


def _is_namesake(name: str, other: str) -> bool:
    """Formats replace the characters that they cannot hold."""
    return len(name) == len(other) and all(a == b or b == "_" for a, b in zip(name, other, strict=True))


def _own_values(sketch: Sketch) -> list[np.ndarray]:
    """In any one reading."""
    return [next(iter(values.values())) for values in sketch.values]


def _is_whole(sketch: Sketch) -> bool:
    return all(np.array_equal(values, np.rint(values)) for values in _own_values(sketch))


def _direction(samples: Sequence[np.ndarray]) -> np.ndarray:
    """Of length 1, around the mean, and without mask constants. Large samples and small ones count the same."""
    parts = [np.copysign(without_masks(np.abs(x)), x).astype(np.float64) for x in samples]
    if min(part.size for part in parts) >= _FEWEST_VALUES:
        parts = [_normalized(part) for part in parts]
    return _normalized(np.concatenate(parts))


def _normalized(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean()
    return centred / max(float(np.linalg.norm(centred)), 1e-300)


def _distances(expected: Sequence[Sketch], actual: Sequence[Sketch]) -> tuple[np.ndarray, Callable[[int, int], Perm]]:
    """Of each pair, in the layout that brings it nearest; and which that is."""
    shapes = expected[0].shapes
    perms = perms_for(shapes[0])
    rows = np.array([_direction(_own_values(each)) for each in expected])
    columns = (np.array([_direction(each.read_as(shapes, perm)) for each in actual]) for perm in perms)
    cosines = np.round([np.clip(rows @ each.T, 0, 1) for each in columns], 12) * (rows.shape[1] >= _FEWEST_VALUES)
    best = cosines.argmax(0)
    return np.sqrt(1 - cosines.max(0) ** 2), lambda row, column: perms[best[row, column]]


def _in_units(expected: Sketch, actual: Sketch, perm: Perm) -> Match:
    """The scale and the zero point that the models state or imply; failing those, the ones that fit best."""
    port, other = expected.port.with_encoding(perm=perm), actual.port
    x = np.concatenate(_own_values(expected)).astype(np.float64)
    y = np.concatenate(actual.read_as(expected.shapes, perm)).astype(np.float64)
    options = _likely_units(port, other)
    errors = [float(np.abs(y / scale + zero_point - x).mean()) for scale, zero_point in options]
    if is_float(other.dtype):  # drift can hide a small zero point, and floats are nearly always without theirs
        errors[0] *= 1.5
    is_emulated = is_float(other.dtype) and not is_float(port.dtype)
    shift = round(float(np.median(x - y)))  # some other zero point; drift makes this guess unsure
    if is_emulated and (error := np.abs(y + shift - x).mean()) < min(errors) / 2:
        options, errors = [(1.0, shift)], [float(error)]
    scale, zero_point = options[int(np.argmin(errors))]
    fitted = fit(x, y)
    least = float(np.abs(y / fitted[0] + fitted[1] - x).mean())
    # Real values for integers that state no scale: only a fit can tell it, and it must be clearly better.
    is_fitted = is_emulated and port.quantization is None and abs(fitted[0] - 1) > 0.005 and least < min(errors) / 1.2
    is_plausible = scale / _SCALE_MISFIT < fitted[0] < scale * _SCALE_MISFIT
    if is_fitted:
        (scale, zero_point), is_plausible = fitted, x.size >= _FEWEST_TO_FIT
    port = port.with_encoding(scale=scale, zero_point=zero_point)
    return Match(other.name, port, actual.dtype or other.dtype, expected.shapes, actual.shapes, is_fitted, is_plausible)


def _likely_units(port: Port, other: Port) -> list[tuple[float, float]]:
    """Scales and zero points with which `other` may encode `port`. The first changes nothing."""
    options: list[tuple[float, float]] = [(1.0, 0), *([port.quantization] if port.quantization else [])]
    if other.quantization is not None and (port.quantization or is_float(port.dtype)):
        (scale, zero), (other_scale, other_zero) = port.quantization or (1.0, 0), other.quantization
        options.append((scale / other_scale, zero - other_zero * other_scale / scale))
    if not is_float(port.dtype):  # without the zero point, and int8 for uint8 or the other way round
        options += [(1.0, port.quantization[1] if port.quantization else port.zero_point), (1.0, 128), (1.0, -128)]
    return options


def fit(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """`y = (x - zero_point) * scale`. The ratio of the spreads, unlike a regression, is not shrunk by noise."""
    scale = float(y.std() / x.std()) if x.std() and y.std() else 1.0
    return scale, float(x.mean() - y.mean() / scale)
