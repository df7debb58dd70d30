"""What every frontend and pass can rely on when it builds hub nodes."""

import numpy as np
import pytest

import bridge
from bridge.hub.builder import Builder, new_graph
from bridge.hub.origin import Origin
from bridge.hub.values import FLOAT32, constant, new_value


@pytest.mark.parametrize("x", [new_value(FLOAT32, (2, 6)), constant(np.zeros((2, 6), np.int16))])
@pytest.mark.parametrize("shape", [[2, 5], [None, 5], [], [0, 12], [2, 6, 2]])
def test_a_reshape_must_keep_the_number_of_elements(x, shape):
    with pytest.raises(bridge.InvalidModelError, match=r"the elements of \[2, 6\] do not fit"):
        Builder(new_graph(), Origin("test", "test")).reshape(x, shape)
