"""Files may list operators in any order; a Block has them in one that runs."""

import heapq

from bridge.errors import InvalidModelError
from bridge.tosa.graph import Block, Operator


def sort_operators(block: Block) -> None:
    """Put each operator after those that it reads. The uses of a variable, and an order that runs, stay as they are."""
    operators = block.operators
    waiting = _predecessors(operators)
    followers: list[list[int]] = [[] for _ in operators]
    for index, predecessors in enumerate(waiting):
        for predecessor in predecessors:
            followers[predecessor].append(index)
    ready = [index for index, predecessors in enumerate(waiting) if not predecessors]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(operators[index])
        for follower in followers[index]:
            waiting[follower].remove(index)
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    if len(ordered) < len(operators):
        raise InvalidModelError(f"{operators[_on_cycle(waiting)]}: it depends on its own result")
    block.operators = ordered


def _predecessors(operators: list[Operator]) -> list[set[int]]:
    producers = {tensor: index for index, op in enumerate(operators) for tensor in op.outputs}
    last_use: dict[str, int] = {}
    predecessors = []
    for index, op in enumerate(operators):
        variables = _variables(op)
        predecessors.append(
            {producers[tensor] for tensor in op.inputs if tensor in producers}
            | {last_use[name] for name in variables if name in last_use}
        )
        last_use.update(dict.fromkeys(variables, index))
    return predecessors


def _variables(op: Operator) -> set[str]:
    nested = [inner for block in op.blocks for inner in block.all_operators()]
    return {user.attributes["name"] for user in (op, *nested) if user.kind in ("VARIABLE_READ", "VARIABLE_WRITE")}


def _on_cycle(waiting: list[set[int]]) -> int:
    """An operator that waits for itself, rather than one that only comes after such."""
    index = next(index for index, predecessors in enumerate(waiting) if predecessors)
    seen = set()
    while index not in seen:
        seen.add(index)
        index = min(waiting[index])
    return index
