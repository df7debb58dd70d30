"""Both ways of writing a Resize read its positions from one place, which must agree with onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto

import bridge
from tests.harness import check
from tests.networks import Network

RULES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@pytest.mark.parametrize("to", ["ncnn", "tosa"])
@pytest.mark.parametrize("rule", RULES)
def test_a_position_between_two_neighbours_takes_the_same_one(tmp_path, rule, to):
    n = Network()
    x = n.input(1, 1, 10, 15)
    for rounding in ROUNDINGS * 6:
        scales = np.float32([1, 1, *n.random.integers(3, 30, 2) / 10])  # tenths put many positions near a tie
        n.op("Resize", x, None, scales, coordinate_transformation_mode=rule, nearest_mode=rounding)
    check(n.save(tmp_path), to, exact=True)


@pytest.mark.parametrize("to", ["ncnn", "tosa"])
@pytest.mark.parametrize("attribute", ["mode", "nearest_mode", "coordinate_transformation_mode"])
def test_an_unknown_rule_is_named(tmp_path, attribute, to):
    n = Network()
    n.op("Resize", n.input(1, 1, 4, 4), None, None, [1, 1, 7, 7], **{attribute: "area"})
    with pytest.raises(bridge.BridgeError, match=f"{attribute}.*'area'"):
        bridge.convert(n.save(tmp_path), tmp_path, to=to, verify=False)


@pytest.mark.parametrize("rule", RULES)
def test_every_mode_in_tosa(rule, tmp_path):
    n = Network()
    x, how = n.input(1, 2, 6, 40), {"coordinate_transformation_mode": rule}
    modes = [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5}]
    for mode in [*modes, *({"nearest_mode": rounding} for rounding in ROUNDINGS)]:
        for sizes in ([12, 80], [9, 25], [1, 2]):
            n.op("Resize", x, None, None, [1, 2, *sizes], **how, **mode)
        n.op("Resize", x, None, np.float32([1, 1, 1.75, 0.5]), **how, **mode)
    check(n.save(tmp_path), "tosa")


def test_rarer_forms_in_tosa(tmp_path):
    n = Network()
    x = n.input(1, 2, 6, 9)
    for mode in ("linear", "cubic"):
        n.op("Resize", x, None, None, [1, 2, 4, 3], mode=mode, antialias=1)
    for policy in ("not_larger", "not_smaller"):
        n.op("Resize", x, None, None, [12, 27], axes=[2, 3], mode="linear", keep_aspect_ratio_policy=policy)
    region = np.float32([0, 0, 0.2, -0.3, 1, 1, 1.4, 0.8])
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 3.0}
    n.op("Resize", x, region, None, [1, 2, 5, 7], mode="linear", **crop)
    n.op("Resize", n.input(1, 2, 3, 4, 5), None, None, [1, 2, 5, 8, 3], mode="linear")
    n.op("Resize", n.input(1, 2, 5), None, None, [1, 2, 15])
    n.op("Resize", n.op("Cast", n.op("Mul", x, 1e6), to=TensorProto.INT32), None, None, [1, 2, 12, 18])
    check(n.save(tmp_path), "tosa")
