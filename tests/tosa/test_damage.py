"""A damaged file is refused with a BridgeError, or is still a valid graph that prints and reads back."""

import json
import random

import pytest

from bridge import BridgeError
from bridge.tosa import reading, writing
from tests.tosa import graphs, old_files
from tests.tosa.files import to_flatbuffer

ODD_NUMBERS = [-1, 0, 1, 3, 2**31 - 1, 2**70, 0.5]
ODD_VALUES = [None, True, *ODD_NUMBERS, "", "x0", "main", "SHAPE", "INT4", "ADD", [], [0], [-1], {}]


def is_refused(data):
    try:
        graph = reading.read(data)
    except BridgeError:
        return True
    reading.read(to_flatbuffer(graph))
    return False


def places(tree):
    pending = [tree]
    while pending:
        node = pending.pop()
        for key, child in node.items() if isinstance(node, dict) else enumerate(node[:40]):
            yield node, key
            if isinstance(child, dict | list):
                pending.append(child)


@pytest.mark.parametrize("build", [*graphs.EXAMPLES, None])
def test_changed_bytes(build, rounds=60):
    whole = to_flatbuffer(build()) if build else old_files.as_binary(old_files.dense_layer())
    rng, refused = random.Random(1), 0
    for _ in range(rounds):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 0x80, 0xFF, rng.randrange(256)])
        refused += is_refused(bytes(data))
    assert refused


@pytest.mark.parametrize("build", [*graphs.EXAMPLES, None])
def test_changed_json_values(build, rounds=60):
    whole = writing.to_json(build()) if build else old_files.as_json(old_files.dense_layer())
    rng, refused = random.Random(2), 0
    for _ in range(rounds):
        tree = json.loads(whole)
        node, key = rng.choice(list(places(tree)))
        node[key] = rng.choice(ODD_VALUES)
        refused += is_refused(json.dumps(tree).encode())
    assert refused


def test_every_truncation_is_refused():
    data = to_flatbuffer(graphs.variables())
    assert all(is_refused(data[:size]) for size in range(len(data)))
