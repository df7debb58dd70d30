"""The shapes that a model's inputs get, from its own and those the user gives."""

import dataclasses
from collections.abc import Mapping, Sequence

from bridge.errors import UsageError
from bridge.hub.shapes import Shape, compatible, show
from bridge.limits import check_size
from bridge.options import InputShapes, Options
from bridge.text import counted


def static_input_shapes(inputs: Sequence[tuple[str, Shape | None]], options: Options) -> list[Shape]:
    """For a runtime without dynamic dimensions."""
    return input_shapes(inputs, dataclasses.replace(options, static=True))[0]


def input_shapes(inputs: Sequence[tuple[str, Shape | None]], options: Options) -> tuple[list[Shape], list[str]]:
    """The shape of each input, and notes on what was assumed. None is an unknown rank."""
    given = _by_position([name for name, _ in inputs], options.input_shapes)
    shapes, notes = [], []
    for (name, shape), wanted in zip(inputs, given, strict=True):
        if shape is None:
            if wanted is None:
                raise UsageError(f"input {name!r} has no rank; give its shape, as in --input-shape {name}=1,224,224,3")
            shape = (None,) * len(wanted)
        if wanted is not None:
            shape = _fitted(name, shape, tuple(int(size) for size in wanted))
        elif options.static and None in shape[1:]:
            example = ",".join(str(size or ("N" if axis else 1)) for axis, size in enumerate(shape))
            raise UsageError(
                f"input {name!r} has the dynamic shape {show(shape)}, and the target needs a static one; "
                f"give it with --input-shape {name}={example}"
            )
        elif options.static and None in shape:
            shape = (1, *shape[1:])
            notes.append(f"input {name!r} has a dynamic batch size, now fixed at 1; --input-shape sets another")
        check_size(name, shape)
        shapes.append(shape)
    return shapes, notes


def _by_position(names: list[str], given: InputShapes | None) -> list[Sequence[int] | None]:
    if isinstance(given, Mapping):
        if unknown := [name for name in given if name not in names]:
            raise UsageError(f"the model has no input {unknown[0]!r}; its inputs are {', '.join(map(repr, names))}")
        return [given.get(name) for name in names]
    listed = list(given or ())
    if len(listed) > len(names):
        raise UsageError(f"{len(listed)} input shapes were given, but the model has {counted(len(names), 'input')}")
    return listed + [None] * (len(names) - len(listed))


def _fitted(name: str, shape: Shape, wanted: tuple[int, ...]) -> Shape:
    if not compatible(shape, wanted) or any(size < 1 for size in wanted):
        raise UsageError(f"input {name!r} is {show(shape)} and cannot be {show(wanted)}; only a ? can be set")
    return wanted
