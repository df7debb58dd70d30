"""A lowering's annotations say what the file must give it. These hold an operator to them before the call."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bridge.errors import InvalidModelError

Ints = Sequence[int]


def first_misfit(handler: Callable[..., Any], operands: Sequence[object]) -> int | None:
    """The index of an operand that is not of its parameter's type. What that means depends on the format."""
    parameters = _parameters(handler)
    slots = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    needed = sum(p.default is p.empty for p in slots)
    slots += [p for p in parameters if p.kind is p.VAR_POSITIONAL] * len(operands)
    if not needed <= len(operands) <= len(slots):
        raise InvalidModelError(f"it should have {needed} operand(s), not {len(operands)}")
    return next((index for index, x in enumerate(operands) if not isinstance(x, slots[index].annotation)), None)


def check_attributes(handler: Callable[..., Any], attributes: Mapping[str, Any]) -> None:
    for parameter in _parameters(handler):
        if parameter.kind is not parameter.KEYWORD_ONLY:
            continue
        if parameter.name not in attributes:
            if parameter.default is parameter.empty:
                raise InvalidModelError(f"it lacks the attribute {parameter.name}")
        elif not _fits(attributes[parameter.name], parameter.annotation):
            raise InvalidModelError(f"its attribute {parameter.name} has the wrong type")


def _fits(value: Any, annotation: Any) -> bool:
    if annotation == Ints:
        return isinstance(value, list) and all(isinstance(item, int) for item in value)
    return isinstance(value, annotation)


@functools.cache
def _parameters(handler: Callable[..., Any]) -> list[inspect.Parameter]:
    """A handler's parameters after the builder."""
    return list(inspect.signature(handler).parameters.values())[1:]
