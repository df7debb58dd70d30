"""Finds the inner tensors that two models share, by their values: names, layouts and units may all differ.

The reference has an int8 tensor `conv` [1, 2, 4, 2], with scale 0.5 and zero point -8. The candidate has two float
tensors of that size, channels first:

    conv      -8 -7 -6 -5 -4 -3 -2 -1    0   1   2   3   4   5   6   7
    a          0  1  2  3  4  5  6  7  0.5 1.5 2.5 3.5 4.5 5.5 6.5 7.5
    b          0  1  2  3  4  4  4  4  0.5 1.5 2.5 3.5   4   4   4   4

1. Each is read in every usual layout, and its distance from `conv` is the sine of the angle between the two around
   their means, which no scale or zero point changes. Read channels first, `a` is at 0 and `b` at 0.42.
2. `a` and `conv` are each other's nearest, so they match. A name only settles a near tie, or matches a tensor that is
   too wrong to be near.
3. Of the scales and zero points that the two files state or imply, 0.5 and -8 bring the values together:
   `a` is `(conv + 8) * 0.5`, transposed by (0, 3, 1, 2).
"""

import itertools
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
_FEWEST_TO_FIT = 64  # from fewer, accumulated error bends a scale so far that the next layer seems wrong
_ROUNDING_NOISE = 0.4  # quantization steps, root mean square
_SCALE_MISFIT = 3  # beyond it, the candidate's tensor is an earlier stage, such as the sum of a mean
_FARTHEST = 0.6  # as the sine of the angle between two tensors
_NEAR_TIE = 1.05  # times the distance of the nearest; among those, the name and the type decide
_ANGLE_NOISE = 1e-6
# So that time stays linear: tensors of one shape are taken a block at a time, and each keeps only its nearest.
_BLOCK, _MOST_NEIGHBOURS = 256, 8

Scores = dict[str, tuple[float, Perm]]  # for tensors of the candidate: how far, and in which layout


@dataclass(frozen=True)
class Match:
    """A tensor of the candidate that holds one of the reference."""

    name: str  # of the candidate's tensor
    port: Port  # the reference's tensor, and how the candidate's encodes it
    dtype: np.dtype  # of the candidate's tensor
    shapes: Sequence[Shape]  # of the reference's, in each sample
    candidate_shapes: Sequence[Shape]  # of the candidate's
    is_fitted: bool  # the scale comes from the values, so it is only nearly right
    is_plausible: bool  # the two have about the same spread in these units
    is_sure: bool = False  # both the names and the values agree


def match_tensors(expected: Mapping[str, Sketch], actual: Mapping[str, Sketch]) -> dict[str, Match]:
    """The match of each tensor of the reference that has one, in their order."""
    scores = _scores(expected, actual)
    matches = _match_by_value(expected, actual, scores)
    # A tensor that is too wrong to be near still matches by name.
    taken = {match.name for match in matches.values()}
    for name, options in scores.items():
        for other, (_, perm) in options.items():
            if name not in matches and other not in taken and _is_namesake(name, other):
                match = _in_units(expected[name], actual[other], perm)
                if match.is_plausible or not match.is_fitted:
                    matches[name] = match
                    taken.add(other)
    return {name: matches[name] for name in expected if name in matches}


def _match_by_value(
    expected: Mapping[str, Sketch], actual: Mapping[str, Sketch], scores: Mapping[str, Scores]
) -> dict[str, Match]:
    """Two tensors match if each is the other's nearest, or all but that."""
    nearest: dict[str, float] = {}  # for each tensor of the candidate, its least distance
    for options in scores.values():
        for other, (distance, _) in options.items():
            nearest[other] = min(distance, nearest.get(other, _FARTHEST))
    is_whole = {other: _is_whole(actual[other]) for other in nearest}

    matches: dict[str, Match] = {}
    taken: set[str] = set()
    for name, options in scores.items():
        if not options:
            continue
        least = min(distance for distance, _ in options.values())
        # Once errors have spread, a tensor before its rounding is the nearer one, but it has not been clamped yet.
        rounding = _rounding_distance(expected[name])
        near = []
        for other, (distance, perm) in options.items():
            margin = _ANGLE_NOISE + (rounding if is_whole[other] else 0)
            if distance < min(_FARTHEST, _NEAR_TIE * min(least, nearest[other]) + margin):
                near.append(_in_units(expected[name], actual[other], perm))
        near = [match for match in near if match.is_plausible]
        near.sort(key=lambda match: (not _is_namesake(name, match.name), match.is_fitted, not is_whole[match.name]))
        if near and near[0].name not in taken:  # else this tensor is a copy of an earlier one
            matches[name] = replace(near[0], is_sure=_is_namesake(name, near[0].name))
            taken.add(near[0].name)
    return matches


def _rounding_distance(sketch: Sketch) -> float:
    """How much distance rounding to whole numbers adds to this tensor."""
    if is_float(sketch.port.dtype):
        return 0.0
    spread = float(np.concatenate(_values_of(sketch)).std(dtype=np.float64))
    return _ROUNDING_NOISE / max(spread, 1)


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
        others = by_size[sizes]
        if not (others and sum(sizes)):
            continue
        for start in range(0, len(names), _BLOCK):
            namesakes = {}
            for name in names[start : start + _BLOCK]:
                namesakes[name] = [other for other in by_name[sizes, _plain_name(name)] if _is_namesake(name, other)]
            # Both models compute in about the same order, so only the blocks around this one are searched.
            first = max((start - _BLOCK) * len(others) // len(names), 0)
            last = (start + 2 * _BLOCK) * len(others) // len(names)
            scores |= _score_block(expected, actual, namesakes, others[first:last])
    return scores


def _score_block(
    expected: Mapping[str, Sketch],
    actual: Mapping[str, Sketch],
    namesakes: Mapping[str, Sequence[str]],
    nearby: Sequence[str],
) -> dict[str, Scores]:
    """Scores the reference's tensors that are the keys of `namesakes`, against those and the `nearby` ones."""
    window = list(dict.fromkeys(itertools.chain(nearby, *namesakes.values())))
    columns = {other: column for column, other in enumerate(window)}
    distances, perms = _distances([expected[name] for name in namesakes], [actual[other] for other in window])
    scores = {}
    for row, name in enumerate(namesakes):
        nearest = np.argsort(distances[row], kind="stable")[:_MOST_NEIGHBOURS]
        kept = set(nearest[distances[row, nearest] < _FARTHEST])
        kept.update(columns[other] for other in namesakes[name])
        scores[name] = {window[column]: (float(distances[row, column]), perms(row, column)) for column in sorted(kept)}
    return scores


def _plain_name(name: str) -> str:
    return re.sub(r"[^0-9A-Za-z]", "_", name)


def _is_namesake(name: str, other: str) -> bool:
    """Whether `other` is `name`, perhaps with "_" for characters that its format cannot hold."""
    return len(name) == len(other) and all(a == b or b == "_" for a, b in zip(name, other, strict=True))


def _values_of(sketch: Sketch) -> list[np.ndarray]:
    """The values of each sample, in any one layout."""
    return [next(iter(values.values())) for values in sketch.values]


def _is_whole(sketch: Sketch) -> bool:
    return all(np.array_equal(values, np.rint(values)) for values in _values_of(sketch))


def _direction(samples: Sequence[np.ndarray]) -> np.ndarray:
    """The values as a unit vector around their mean, without mask constants. All samples count the same."""
    parts = [np.copysign(without_masks(np.abs(x)), x).astype(np.float64) for x in samples]
    if min(part.size for part in parts) >= _FEWEST_VALUES:
        parts = [_normalized(part) for part in parts]
    return _normalized(np.concatenate(parts))


def _normalized(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean()
    return centred / max(float(np.linalg.norm(centred)), 1e-300)


def _distances(expected: Sequence[Sketch], actual: Sequence[Sketch]) -> tuple[np.ndarray, Callable[[int, int], Perm]]:
    """The distance of each pair in the layout that brings it nearest, and a function that gives that layout."""
    shapes = expected[0].shapes
    perms = perms_for(shapes[0])
    rows = np.array([_direction(_values_of(each)) for each in expected])
    columns = (np.array([_direction(each.read_as(shapes, perm)) for each in actual]) for perm in perms)
    cosines = np.round([np.clip(rows @ each.T, 0, 1) for each in columns], 12)  # [layout, expected, actual]
    if rows.shape[1] < _FEWEST_VALUES:
        cosines = np.zeros_like(cosines)
    best = cosines.argmax(0)
    return np.sqrt(1 - cosines.max(0) ** 2), lambda row, column: perms[best[row, column]]


def _in_units(expected: Sketch, actual: Sketch, perm: Perm) -> Match:
    """The match, with a scale and zero point that the models state or imply; failing those, the best fit."""
    port, other = expected.port.with_encoding(perm=perm), actual.port
    x = np.concatenate(_values_of(expected)).astype(np.float64)
    y = np.concatenate(actual.read_as(expected.shapes, perm)).astype(np.float64)
    options = _likely_units(port, other)
    errors = [float(np.abs(y / scale + zero_point - x).mean()) for scale, zero_point in options]
    if is_float(other.dtype):  # accumulated error can hide a small zero point, and floats rarely keep theirs
        errors[0] *= 1.5
    is_emulated = is_float(other.dtype) and not is_float(port.dtype)
    shift = round(float(np.median(x - y)))  # some other zero point; accumulated error makes this guess unsure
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
    """The scale and the zero point with which `y` is about `(x - zero_point) * scale`.

    The scale is the ratio of the spreads, which noise does not shrink as it does the slope of a regression.
    """
    scale = float(y.std() / x.std()) if x.std() and y.std() else 1.0
    return scale, float(x.mean() - y.mean() / scale)
