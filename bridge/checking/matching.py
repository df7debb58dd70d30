"""Finds the inner tensors that two models share, by their values: names, layouts and units may all differ."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bridge.checking.runner import Tensors
from bridge.hub.model import Port
from bridge.hub.values import is_float

_SUBSET = 2048  # elements of each sample that are compared
_FEWEST_VALUES = 16  # fewer correlate by chance
_ROUNDING_NOISE = 0.4  # steps, root mean square
_SCALE_MISFIT = 3  # beyond it, the candidate's tensor is an earlier stage, such as the sum of a mean
_FARTHEST = 0.6  # as the sine of the angle between two tensors
_NEAR_TIE = 1.05  # times the distance of the nearest; among those, the name and the type decide

Perm = tuple[int, ...]


@dataclass(frozen=True)
class Match:
    name: str  # of the candidate's tensor
    port: Port  # the reference's tensor, and how that one carries it
    is_fitted: bool  # the scale comes from the values, so it is only nearly right
    is_plausible: bool  # the two have about the same spread in these units
    is_sure: bool = False  # both the names and the values agree


def match_tensors(
    ours: Mapping[str, Port], theirs: Mapping[str, Port], wanted: Sequence[Tensors], got: Sequence[Tensors]
) -> dict[str, Match]:
    """For the reference's tensors `ours`, in their order. Two match if each is the other's nearest, or by name."""
    wanted = [{name: port.typed(each[name]) for name, port in ours.items()} for each in wanted]
    scores = _scores(ours, theirs, wanted, got)
    nearest: dict[str, float] = {}
    for other, (distance, _) in (item for each in scores.values() for item in each.items()):
        nearest[other] = min(distance, nearest.get(other, _FARTHEST))
    is_whole = {other: _is_whole(got[0][other]) for other in nearest}

    def read(name: str, other: str) -> Match:
        port = replace(ours[name], shape=wanted[0][name].shape, perm=scores[name][other][1])
        return _in_units(other, port, theirs[other], [t[name] for t in wanted], [t[other] for t in got])

    matches: dict[str, Match] = {}
    taken: set[str] = set()
    for name, options in scores.items():
        best = min((distance for distance, _ in options.values()), default=_FARTHEST)
        # Once errors have spread, a tensor before its rounding is the nearer one, but it has not been clamped yet.
        rounding = 0 if is_float(ours[name].dtype) else _ROUNDING_NOISE / max(float(wanted[0][name].std()), 1)
        near = [
            read(name, other)
            for other, (distance, _) in options.items()
            if distance < min(_FARTHEST, _NEAR_TIE * min(best, nearest[other]) + 1e-6 + rounding * is_whole[other])
        ]
        near = [match for match in near if match.is_plausible]
        near.sort(key=lambda match: (not _is_namesake(name, match.name), match.is_fitted, not is_whole[match.name]))
        if near and near[0].name not in taken:  # else this tensor is a copy of an earlier one
            matches[name] = replace(near[0], is_sure=_is_namesake(name, near[0].name))
            taken.add(near[0].name)
    for name, options in scores.items():
        for other in options:
            if name not in matches and other not in taken and _is_namesake(name, other):
                matches[name] = read(name, other)
                taken.add(other)
    return {name: matches[name] for name in ours if name in matches}


def _scores(
    ours: Iterable[str], theirs: Iterable[str], wanted: Sequence[Tensors], got: Sequence[Tensors]
) -> dict[str, dict[str, tuple[float, Perm]]]:
    """For each of ours, those of theirs that are near or have its name: how far, and in which layout."""
    by_size, by_shape = defaultdict(list), defaultdict(list)
    scores: dict[str, dict[str, tuple[float, Perm]]] = {name: {} for name in ours}
    for name in theirs:
        by_size[got[0][name].size].append(name)
    for name in scores:
        by_shape[wanted[0][name].shape].append(name)
    for shape, names in by_shape.items():
        if (others := by_size[math.prod(shape)]) and math.prod(shape):
            distances, perms = _distances(shape, names, others, wanted, got)
            for (row, name), (column, other) in itertools.product(enumerate(names), enumerate(others)):
                if distances[row, column] < _FARTHEST or _is_namesake(name, other):
                    scores[name][other] = float(distances[row, column]), perms[row][column]
    return scores


def _is_namesake(name: str, other: str) -> bool:
    """Formats replace the characters that they cannot hold."""
    return len(name) == len(other) and all(a == b or b == "_" for a, b in zip(name, other, strict=True))


def _is_whole(array: np.ndarray) -> bool:
    return not is_float(array.dtype) or np.array_equal(array, np.rint(array))


def layouts_of(shape: Sequence[int | None]) -> list[Perm]:
    """As it is, channels first, and channels last."""
    rank = len(shape)
    turned = [(0, rank - 1, *range(1, rank - 1)), (0, *range(2, rank), 1)] if rank > 2 else []
    return list(dict.fromkeys([tuple(range(rank)), *turned]))


def _subset(size: int) -> np.ndarray:
    return np.arange(size) if size <= _SUBSET else np.random.default_rng(0).integers(size, size=_SUBSET)


def _distances(
    shape: tuple[int, ...], names: list[str], others: list[str], wanted: Sequence[Tensors], got: Sequence[Tensors]
) -> tuple[np.ndarray, list[list[Perm]]]:
    places = _subset(size := math.prod(shape))
    perms = layouts_of(shape)
    if len(shape) in (2, 3):  # a transposed matrix, or time before the batch
        perms.append((1, 0, *range(2, len(shape))))

    def directions(tensors: Sequence[Tensors], chosen: list[str], where: np.ndarray) -> np.ndarray:
        rows = np.array([np.concatenate([each[name].flat[where] for each in tensors]) for name in chosen], np.float64)
        rows = np.nan_to_num(rows, posinf=0, neginf=0)
        rows -= rows.mean(1, keepdims=True)
        return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)

    ours, indices, layers = directions(wanted, names, places), np.unravel_index(places, shape or (1,)), []
    for perm in perms:
        moved = np.ravel_multi_index([indices[a] for a in perm], [shape[a] for a in perm]) if perm else places
        layers.append(np.clip(ours @ directions(got, others, moved).T, 0, 1))
    cosines = np.round(layers, 12) * (size * len(wanted) >= _FEWEST_VALUES)
    return np.sqrt(1 - cosines.max(0) ** 2), [[perms[index] for index in row] for row in cosines.argmax(0)]


def _in_units(name: str, port: Port, other: Port, wanted: list[np.ndarray], got: list[np.ndarray]) -> Match:
    """The scale and the zero point that the models state or imply; failing those, the ones that fit best."""
    places = _subset(got[0].size)
    x = np.concatenate([each.transpose(port.order).flat[places] for each in wanted])
    y = np.concatenate([each.flat[places] for each in got])
    x, y = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (x, y))
    options = _likely_units(port, other)
    errors = [float(np.abs(y / scale + zero_point - x).mean()) for scale, zero_point in options]
    if is_float(other.dtype):  # drift can hide a small zero point, and floats are nearly always without theirs
        errors[0] *= 1.5
    shift = round(float(np.median(x - y)))  # codes without some other zero point; drift makes this guess unsure
    if is_float(other.dtype) and not is_float(port.dtype) and (error := np.abs(y + shift - x).mean()) < min(errors) / 2:
        options, errors = [(1.0, shift)], [float(error)]
    scale, zero_point = options[int(np.argmin(errors))]
    fitted = fit(x, y)
    least = float(np.abs(y / fitted[0] + fitted[1] - x).mean())
    is_free = is_float(other.dtype) and not is_float(port.dtype) and port.quantization is None
    # Real values for codes that state no scale: only a fit can tell it, and it must be clearly better.
    if is_free and abs(fitted[0] - 1) > 0.005 and least < min(errors) / 1.2:
        return Match(name, replace(port, scale=fitted[0], zero_point=fitted[1]), is_fitted=True, is_plausible=True)
    is_plausible = scale / _SCALE_MISFIT < fitted[0] < scale * _SCALE_MISFIT
    return Match(name, replace(port, scale=scale, zero_point=zero_point), is_fitted=False, is_plausible=is_plausible)


def _likely_units(port: Port, other: Port) -> list[tuple[float, float]]:
    """Scales and zero points with which `other` may carry `port`. The first changes nothing."""
    options: list[tuple[float, float]] = [(1.0, 0), *([port.quantization] if port.quantization else [])]
    if other.quantization is not None and (port.quantization or is_float(port.dtype)):
        (ours, our_zero), (theirs, their_zero) = port.quantization or (1.0, 0), other.quantization
        options.append((ours / theirs, our_zero - their_zero * theirs / ours))
    if not is_float(port.dtype):  # centred codes, and int8 for uint8 or the other way round
        options += [(1.0, port.quantization[1] if port.quantization else port.zero_point), (1.0, 128), (1.0, -128)]
    return options


def fit(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """`y = (x - zero_point) * scale`. The ratio of the spreads, unlike a regression, is not shrunk by noise."""
    scale = float(y.std() / x.std()) if x.std() and y.std() else 1.0
    return scale, float(x.mean() - y.mean() / scale)
