import pytest

from bridge.passes.fusions.attention import fuse_attention
from tests.passes.harness import after, kinds


def fused(queries="2, 3", keys="2, 3", mask="1, 7", axis=-1):
    inputs = f"float[{queries}, 5, 4] q, float[{keys}, 4, 7] k, float[{keys}, 7, 6] v, float[{mask}] mask"
    text = f"""({inputs}) => (float[{queries}, 5, 6] y) <float scale = {{0.25}}> {{
        product = MatMul(q, k)
        scaled = Mul(product, scale)
        scores = Add(scaled, mask)
        weights = Softmax<axis = {axis}>(scores)
        y = MatMul(weights, v)
    }}"""
    return kinds(after(fuse_attention, text))


@pytest.mark.parametrize("mask", ["7", "1, 1, 5, 7", "2, 1, 1, 7", "3, 5, 1"])
def test_the_composite_expands_to_what_it_replaced(mask):
    found = fused(mask=mask)
    assert "DotProductAttention" in found and not {"MatMul", "Softmax"} & set(found)


@pytest.mark.parametrize("change", [{"axis": 2}, {"keys": "2, 1"}, {"queries": "n, 3", "keys": "n, 3"}])
def test_other_axes_shared_keys_and_open_sizes_stay_apart(change):
    assert fused(**change) == ["MatMul", "Mul", "Add", "Softmax", "MatMul"]
