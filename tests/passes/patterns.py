"""A pattern is a function that adds operators to a Network, given its one input."""

from tests.networks import Network


def saved(folder, pattern, *arguments, shape=(1, 4, 8, 8), opset=21):
    n = Network(opset)
    pattern(n, n.input(*shape), *arguments)
    return n.save(folder)
