"""Two forms of a tiny model, from one function that takes a Network and whether to build the second."""

import bridge
from tests.networks import Network


def both(folder, build):
    paths = []
    for is_second in (False, True):
        build(n := Network(), is_second)
        paths.append(n.save(folder).rename(folder / f"{'second' if is_second else 'first'}.onnx"))
    return paths


def verified(folder, build, **options):
    return bridge.verify(*both(folder, build), **options)
