"""What the frontends share in making an ONNX Loop.

A body is lowered again, with vaguer shapes, until it gives the shapes that it takes.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar

import numpy as np
import onnx_ir as ir

from bridge.errors import UnsupportedError
from bridge.hub import kinds
from bridge.hub.editing import walk
from bridge.hub.inference import Result
from bridge.hub.values import (
    data_of,
    dtype_of,
    inputs_of,
    is_static,
    new_value,
    retype,
    scalar_of,
    shape_of,
    subgraphs_of,
)
from bridge.limits import MAX_ROUNDS
from bridge.passes.unroll.copying import Unroller, abandon

State = TypeVar("State")

# How these are lowered depends on the size of the image.
_WINDOWED = kinds.CONVOLUTIONS | {"AveragePool", "IntAveragePool", "MaxPool", "Resize"}


class While(Protocol[State]):
    """A source's loop that tests its state before each round."""

    def goes_on(self, state: State) -> ir.Value:
        """Lowers the condition in front of the loop."""

    def one_round(self, state: State) -> State:
        """Lowers the body in front of the loop."""

    def as_loop(self, state: State, enters: ir.Value) -> State:
        """Lowers all further rounds as a Loop."""

    def try_as_loop(self, state: State, enters: ir.Value) -> State | None:
        """Like `as_loop`, but None, and without a trace, if anything in it is refused."""

    def refusal_count(self) -> int:
        """How many operators of the model have been refused so far."""


def lower_while(loop: While[State], state: State) -> State:
    """The state after the loop.

    No Loop can hold a body in which a rank changes, in which an operator needs the counter as a constant, such as for
    an axis, or in which a window slides over an image whose size changes. Only such a body is lowered round by round.
    """
    enters = loop.goes_on(state)
    if scalar_of(enters):
        if (last := loop.try_as_loop(state, enters)) is not None:
            return last
        refused = loop.refusal_count()
        for _ in range(MAX_ROUNDS):
            state = loop.one_round(state)
            enters = loop.goes_on(state)
            if not scalar_of(enters) or loop.refusal_count() > refused:
                break
    return state if scalar_of(enters) == 0 else loop.as_loop(state, enters)


def with_final_shapes(unroller: Unroller, results: list[ir.Value]) -> list[ir.Value]:
    """The results of a Loop. If they change their sizes in a constant number of rounds, they get the last ones."""
    loop = results[0].producer()
    assert loop is not None and loop.graph is not None
    if not all(map(is_static, (*inputs_of(loop), *loop.graph.inputs))):
        return results
    needs_sizes = any(_slides_over_dynamic_size(node) for node in walk(subgraphs_of(loop)[0]))
    if (all(map(is_static, results)) and not needs_sizes) or (finals := unroller.foresee(loop)) is None:
        return results
    if needs_sizes:  # `lower_while` then lowers each round, with the padding and the kernel for its own sizes
        raise UnsupportedError("an image changes its size from round to round; export the loop unrolled")
    for result, final in zip(results, finals, strict=True):
        retype(result, dtype_of(result), shape_of(final))
    return [result if data_of(final) is None else final for result, final in zip(results, finals, strict=True)]


def _slides_over_dynamic_size(node: ir.Node) -> bool:
    return node.op_type in _WINDOWED and not is_static(inputs_of(node)[0])


def forms_of(values: Iterable[ir.Value]) -> list[Result]:
    """The type and the shape of each value."""
    return [(dtype_of(value), shape_of(value)) for value in values]


def body_inputs(carried: Iterable[Result]) -> list[ir.Value]:
    """The inputs of a Loop's body: the number of the round, whether it goes on, and then the carried values."""
    return [new_value(np.int64, ()), new_value(np.bool_, ()), *(new_value(*form) for form in carried)]


@contextlib.contextmanager
def abandoned_if_refused(body: ir.Graph) -> Iterator[None]:
    try:
        yield
    except UnsupportedError:
        abandon(body)
        raise
