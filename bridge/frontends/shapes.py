"""The shapes that a model's inputs get, from its own and those the user gives."""

from collections.abc import Callable, Mapping, Sequence

from bridge.errors import UsageError
from bridge.hub.shapes import Shape, compatible, merge, show
from bridge.hub.tensors import NamedShape, binding_names, unnamed
from bridge.limits import check_size
from bridge.options import InputShapes, Options
from bridge.text import counted

Stated = Sequence[tuple[str, NamedShape | None]]  # the name and the shape of each input; None is an unknown rank
Chosen = tuple[list[Shape], list[str]]  # the shape of each input, and notes on what was assumed
# A frontend tells its caller what the file states, and is told the shapes to lower the model for.
ShapeChooser = Callable[[Stated], Chosen]


def input_shapes(inputs: Stated, options: Options) -> Chosen:
    """The stated shapes, with the sizes that the user gives. The other dynamic sizes stay."""
    given = _by_position([name for name, _ in inputs], options.input_shapes)
    shapes = []
    for (name, stated), wanted in zip(inputs, given, strict=True):
        shape = None if stated is None else unnamed(stated)
        if shape is None:
            if wanted is None:
                raise UsageError(f"input {name!r} has no rank; give its shape, as in --input-shape {name}=1,224,224,3")
            shape = (None,) * len(wanted)
        if wanted is not None:
            shape = _fitted(name, shape, tuple(None if size is None else int(size) for size in wanted))
        check_size(name, shape)
        shapes.append(shape)
    return shapes, []


def open_input_shapes(inputs: Stated, options: Options) -> Chosen:
    """Like `input_shapes`, but a dynamic batch size becomes 1 unless the user leaves it open."""
    shapes, notes = input_shapes(inputs, options)
    given = _by_position([name for name, _ in inputs], options.input_shapes)
    names = [binding_names(stated or ()) for _, stated in inputs]
    batches = _batch_names([stated for _, stated in inputs], names)
    leading = {own[0] for own in names if 0 in own}
    chosen: dict[str, int | None] = {}  # what the user gives a leading name holds in the other inputs too
    for own, shape, wanted in zip(names, shapes, given, strict=True):
        if wanted is not None:
            chosen = {name: shape[axis] for axis, name in own.items() if name in leading} | chosen
    for index, ((name, stated), own, wanted) in enumerate(zip(inputs, names, given, strict=True)):
        sizes = list(shapes[index])
        for axis in range(len(sizes)) if wanted is None else ():
            if own.get(axis) in chosen:
                sizes[axis] = chosen[own[axis]]
            elif own.get(axis) in batches or (axis == 0 and sizes[0] is None and 0 not in own):
                sizes[axis] = 1
                notes.append(_batch_note(name))
        shapes[index] = tuple(sizes)
        check_size(name, shapes[index])
        if wanted is not None and stated is not None and unnamed(stated)[1:] != shapes[index][1:]:
            source = show(unnamed(stated))
            notes.append(f"input {name!r} is {source} in the source; the file is for {show(shapes[index])} alone")
    return shapes, list(dict.fromkeys(notes))


def _batch_names(shapes: Sequence[NamedShape | None], names: Sequence[Mapping[int, str]]) -> set[str]:
    """The name of the first dynamic leading axis, and those that stand on leading axes alone.

    Any other is a length, such as the rows of a mask.
    """
    firsts = [own.get(0) for shape, own in zip(shapes, names, strict=True) if shape and not isinstance(shape[0], int)]
    later = {name for own in names for axis, name in own.items() if axis}
    return {name for name in firsts if name is not None and (name == firsts[0] or name not in later)}


def _batch_note(name: str) -> str:
    return f"input {name!r} has a dynamic batch size, now fixed at 1; --input-shape sets another"


def fixed_input_shapes(inputs: Stated, options: Options) -> Chosen:
    """Like `input_shapes`, but a dynamic batch size becomes 1, and the user must give any other dynamic size."""
    shapes, notes = input_shapes(inputs, options)
    for index, ((name, _), shape) in enumerate(zip(inputs, shapes, strict=True)):
        if None in shape[1:]:
            example = ",".join(str(size or ("N" if axis else 1)) for axis, size in enumerate(shape))
            raise UsageError(
                f"input {name!r} has the dynamic shape {show(shape)}, and the target needs a static one; "
                f"give it with --input-shape {name}={example}"
            )
        if None in shape:
            shapes[index] = (1, *shape[1:])
            notes.append(_batch_note(name))
    return shapes, notes


def static_input_shapes(inputs: Stated, options: Options) -> list[Shape]:
    """The shapes for a runtime without dynamic dimensions."""
    return fixed_input_shapes(inputs, options)[0]


def _by_position(names: list[str], given: InputShapes | None) -> Sequence[Sequence[int | None] | None]:
    if isinstance(given, Mapping):
        if unknown := [name for name in given if name not in names]:
            raise UsageError(f"the model has no input {unknown[0]!r}; its inputs are {', '.join(map(repr, names))}")
        return [given.get(name) for name in names]
    listed = list(given or ())
    if len(listed) > len(names):
        raise UsageError(f"{len(listed)} input shapes were given, but the model has {counted(len(names), 'input')}")
    return listed + [None] * (len(names) - len(listed))


def _fitted(name: str, shape: Shape, wanted: Shape) -> Shape:
    if not compatible(shape, wanted) or any(size is not None and size < 1 for size in wanted):
        raise UsageError(f"input {name!r} is {show(shape)} and cannot be {show(wanted)}; only a ? can be set")
    return merge(shape, wanted)
