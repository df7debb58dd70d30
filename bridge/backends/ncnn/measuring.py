"""How a layer learns an open size at run time.

It reads the size off its own input if that has it. Otherwise it gets a ruler as a further input: one line of elements
that is cut out of a model's input, and is as long as that open size. A ruler keeps no large blob alive.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bridge.errors import UnsupportedError
from bridge.hub.symbols import Dim, Dims, Size, Symbol, least, maximum, minimum, product, symbols_in
from bridge.hub.values import FIX_THE_INPUTS
from bridge.ncnn import expressions
from bridge.ncnn.expressions import axis_letters
from bridge.ncnn.graph import MAX_RANK, Blob, Field, Layer, Net, shape_params
from bridge.ncnn.layers import WHOLE_AXIS, Interpolation

Span = tuple[Size, Size]  # where a stretch of an axis starts and stops


@dataclass(frozen=True)
class _Ruler:
    blob: Blob
    formula: str  # the size, with {0} for the ruler's place among a layer's inputs


class Measurer:
    """Adds the layers whose parameters may depend on open sizes, with constants wherever those say the same."""

    def __init__(self, net: Net, release: str | None) -> None:
        self.net = net
        self.release = release  # the oldest ncnn that must run the file; None for the newest
        self._rulers: dict[Symbol, _Ruler] = {}

    @property
    def has_open_sizes(self) -> bool:
        return bool(self._rulers)

    def add_input(self, name: str, shape: Dims) -> tuple[Blob, Blob]:
        """The blob that the caller feeds, and the one for layers to read, which fails unless the sizes hold."""
        if any(symbol.least == 0 for symbol in symbols_in(shape)):
            return self._add_cache(name, shape)
        stated = [size if isinstance(size, int) else 0 for size in shape]
        fed = blob = self._add("Input", name, [], shape, **shape_params(stated))
        for axis, size in enumerate(shape):
            if isinstance(size, Dim) and isinstance(symbol := size.atom, Symbol):
                blob = self._checked(name, blob, symbol, f"0{axis_letters(len(shape))[axis]}")
        for axis, size in enumerate(shape):
            if isinstance(size, Dim) and isinstance(symbol := size.atom, Symbol) and symbol not in self._rulers:
                self._rulers[symbol] = _Ruler(self._line(name, blob, [axis]), "{0}" + axis_letters(len(shape))[axis])
        return fed, blob

    def _add_cache(self, name: str, shape: Dims) -> tuple[Blob, Blob]:
        """An input that may be left unset. ncnn then takes its layer's constant, which is one too wide to be real."""
        (symbol,), letters = symbols_in(shape), axis_letters(len(shape))
        axis = next(axis for axis, size in enumerate(shape) if isinstance(size, Dim))
        marked = max(axis for axis, size in enumerate(shape) if isinstance(size, int))
        unset = [size + (place == marked) if isinstance(size, int) else 1 for place, size in enumerate(shape)]
        fed = self._add("MemoryData", name, [], shape, data=np.zeros(unset, np.float32), **shape_params(unset))
        fed.layer.is_input = True
        formula = f"*({{0}}{letters[axis]},-({unset[marked]},{{0}}{letters[marked]}))"
        blob = self._checked(name, fed, symbol, formula.format(0))
        if symbol not in self._rulers:
            self._rulers[symbol] = _Ruler(self._line(name, blob, [axis, marked]), formula)
        return fed, self._add("Crop", name, [blob], shape, starts=[0], ends=[unset[marked] - 1], axes=[marked])

    def _checked(self, name: str, blob: Blob, symbol: Symbol, given: str) -> Blob:
        """Fails unless the size `given` is within the bounds of `symbol`, and equal to that of the inputs before."""
        if symbol in self._rulers:
            ruler = self._rulers[symbol]
            return self._failing(name, [blob, ruler.blob], f"abs(-({given},{ruler.formula.format(1)}))")
        if symbol.least > 1:
            blob = self._failing(name, [blob], f"max(-({symbol.least},{given}),0)")
        if symbol.most < math.inf:
            blob = self._failing(name, [blob], f"max(-({given},{int(symbol.most)}),0)")
        return blob

    def _failing(self, name: str, inputs: list[Blob], excess: str) -> Blob:
        """The first input as it is. If `excess` is not 0 the Crop is empty, and extraction fails."""
        fields = {"starts_expr": f"*(0w,min({excess},1))", "ends_expr": "0w", "axes_expr": "-1"}
        return self._with_expressions("Crop", name, inputs, inputs[0].shape, fields)

    def required(self, name: str, blob: Blob, excess: Size) -> Blob:
        """`blob`, if the size `excess` is 0. Otherwise extraction fails."""
        inputs = [blob]
        return self._failing(name, inputs, self._listed(inputs, [excess]))

    def broadcastable(self, name: str, first: Blob, second: Blob, axis: int) -> Blob:
        """`first`, if along this axis the two have equal sizes or one has 1. Otherwise extraction fails."""
        sizes = ",".join(f"{index}{axis_letters(len(first.shape))[axis]}" for index in range(2))
        return self._failing(name, [first, second], f"min(abs(-({sizes})),-(min({sizes}),1))")

    def _line(self, name: str, blob: Blob, kept: Sequence[int]) -> Blob:
        cut = [axis for axis, size in enumerate(blob.shape) if axis not in kept and size != 1]
        shape = tuple(size if axis in kept else 1 for axis, size in enumerate(blob.shape))
        if not cut:
            return blob
        return self._add("Crop", f"{name}/ruler", [blob], shape, starts=[0] * len(cut), ends=[1] * len(cut), axes=cut)

    def reshape(self, name: str, blob: Blob, shape: Dims) -> Blob:
        # A 0 copies the size that has the same letter. That of the first axis would be counted in packs.
        copied = dict(zip(axis_letters(len(blob.shape))[1:], blob.shape[1:], strict=True))
        letters = axis_letters(len(shape))
        stated = [
            n if isinstance(n, int) else 0 if copied.get(c) == n else -1 for c, n in zip(letters, shape, strict=True)
        ]
        if stated.count(-1) <= 1:
            return self._add("Reshape", name, [blob], shape, **shape_params(stated))
        # One size is left to the layer: if possible, one that would take a ruler.
        free = max(range(len(shape)), key=lambda axis: (self._needs_ruler(blob, shape[axis]), stated[axis] == -1, axis))
        sizes = [-1 if axis == free else size for axis, size in enumerate(shape)]
        is_slow = blob.shape[0] != shape[0] and any(self._needs_ruler(blob, size) for size in sizes)
        if is_slow and (staged := self._staged(name, blob, shape)) is not None:
            return self.reshape(name, staged, shape)
        inputs = [blob]
        return self._with_expressions("Reshape", name, inputs, shape, {"shape_expr": self._listed(inputs, sizes[::-1])})

    def _staged(self, name: str, blob: Blob, shape: Dims) -> Blob | None:
        """The blob in a shape from which `shape` is quick to reach.

        A Reshape with a ruler copies element by element, 100 times slower, unless its first axis stays as it is.
        So the elements move in a Reshape without one.
        """
        if not self._needs_ruler(blob, shape[0]):
            return self.reshape(name, blob, (shape[0], 1, product(shape[1:])))
        *leading, last = open_sizes = [size for size in shape if isinstance(size, Dim)]
        if len(open_sizes) == MAX_RANK:
            return None
        flat = self.reshape(name, blob, (1, 1, product(shape)))
        return self.reshape(name, flat, (1, *leading, last * product(size for size in shape if isinstance(size, int))))

    def _needs_ruler(self, blob: Blob, size: Size) -> bool:
        inputs = [blob]
        self._listed(inputs, [size])
        return len(inputs) > 1

    def crop(self, name: str, blob: Blob, spans: dict[int, Span], shape: Dims) -> Blob:
        """`spans` lie within their axes."""
        starts = [_start_index(start, blob.shape[axis]) for axis, (start, _) in spans.items()]
        ends = [_end_index(stop, blob.shape[axis]) for axis, (_, stop) in spans.items()]
        if None not in (*starts, *ends):
            return self._add("Crop", name, [blob], shape, starts=starts, ends=ends, axes=list(spans))  # type: ignore[arg-type]
        # To ncnn an end of 0 is the whole axis, so an empty stretch there moves up by one.
        moved = [(start + 1 - minimum(stop, 1), maximum(stop, 1)) for start, stop in spans.values()]
        inputs = [blob]
        fields = {
            "starts_expr": self._listed(inputs, [start for start, _ in moved]),
            "ends_expr": self._listed(inputs, [stop for _, stop in moved]),
            "axes_expr": self._listed(inputs, list(spans)),
        }
        return self._with_expressions("Crop", name, inputs, shape, fields)

    def interpolate(self, name: str, image: Blob, sizes: Sequence[Size], kind: Interpolation, **fields: Field) -> Blob:
        """Resizes each channel of a blob to this height and width."""
        (height, width), shape = sizes, (image.shape[0], *sizes)
        if isinstance(height, int) and isinstance(width, int):
            fields |= {"output_height": height, "output_width": width}
            return self._add("Interp", name, [image], shape, resize_type=kind, **fields)
        inputs = [image]
        listed = self._listed(inputs, [width, height])
        return self._with_expressions("Interp", name, inputs, shape, {"size_expr": listed}, resize_type=kind, **fields)

    def _listed(self, inputs: list[Blob], sizes: Sequence[Size]) -> str:
        """The sizes as a list of expressions. Adds the rulers that they read to `inputs`."""
        own = dict(zip(inputs[0].shape, axis_letters(len(inputs[0].shape)), strict=True))

        def lookup(size: Dim) -> str | None:
            if size in own:
                return f"0{own[size]}"
            if not isinstance(symbol := size.atom, Symbol):
                return None
            if symbol not in self._rulers:
                raise UnsupportedError(f"its sizes do not follow from those of the inputs; {FIX_THE_INPUTS}")
            ruler = self._rulers[symbol]
            if ruler.blob not in inputs:
                inputs.append(ruler.blob)
            return ruler.formula.format(inputs.index(ruler.blob))

        return ",".join(expressions.expression(size, lookup) for size in sizes)

    def _with_expressions(
        self, kind: str, name: str, inputs: list[Blob], shape: Dims, texts: dict[str, str], **fields: Field
    ) -> Blob:
        if self.release is not None and self.release < expressions.FIRST_RELEASE:
            raise UnsupportedError(
                f"its open sizes need ncnn {expressions.FIRST_RELEASE}; raise --ncnn-version, or {FIX_THE_INPUTS}"
            )
        texts = {name: expressions.with_comma(text) for name, text in texts.items()}
        if len(inputs) > expressions.MOST_BLOBS or max(map(len, texts.values())) > expressions.LONGEST:
            raise UnsupportedError(f"its sizes take a longer expression than ncnn reads; {FIX_THE_INPUTS}")
        blob = self._add(kind, name, inputs, shape, **texts, **fields)
        blob.layer.rulers = len(inputs) - 1
        return blob

    def _add(self, kind: str, name: str, inputs: Sequence[Blob], shape: Dims, /, **fields: Field) -> Blob:
        return self.net.add(Layer.of(kind, name, inputs, fields), shape)[0]


def _start_index(start: Size, size: Size) -> int | None:
    """The constant that means `start` to a Crop at every size that leaves it an element."""
    if isinstance(start, int):
        return start
    if isinstance(back := start - size, int):
        return back if back not in (0, WHOLE_AXIS) else None
    return _cap(start, size)


def _end_index(stop: Size, size: Size) -> int | None:
    if isinstance(stop, int):
        return stop
    if stop == size:
        return WHOLE_AXIS
    back = least(stop - size)
    if back > -math.inf and back != WHOLE_AXIS and stop in (size + int(back), maximum(size + int(back), 0)):
        return int(back)
    return _cap(stop, size)


def _cap(index: Size, size: Size) -> int | None:
    """`n`, if `index` is `min(n, size)`."""
    cap = -least(-index)
    return int(cap) if cap < math.inf and minimum(int(cap), size) == index else None
