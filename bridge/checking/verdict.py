"""What the measurements of one comparison amount to. This table is the only place that decides.

End to end, the outputs agree or there is a gap. Layers are measured in isolation, on the reference's own tensors. A
gap is explained if it closes once the declared approximations, and the roundings and picks that were next to their
ties, are given the reference's values: everything else still runs freely, so it must be right.

An int8 network whose softmax is 9 steps off, with every layer within its one step, is verified. A float network that
is 1% off differs, however near each layer is and whatever masks it has, since nothing in it may be off.
"""

import enum
from dataclasses import dataclass


class Verdict(enum.Enum):
    AGREES = "the outputs are within their limits"
    EXPLAINED = "declared approximations, or values next to a tie, explain the gap"
    OUTPUTS_DIFFER = "the outputs differ"
    LAYER_DIFFERS = "an inner layer differs"
    UNCHECKED = "could not be checked"

    @property
    def passes(self) -> bool:
        return self in (Verdict.AGREES, Verdict.EXPLAINED)


@dataclass(frozen=True)
class Evidence:
    has_gap: bool = False  # an output is beyond its limit, end to end
    has_users_limit: bool = False  # --atol or --rtol
    needs_layers: bool = False  # outputs that agree say too little: they hardly move, or rounding may hide a fault
    has_wrong_layer: bool = False
    is_explained: bool = False
    is_unstable: bool = False  # in every sample, float noise alone moves an output of the reference past the cap


_ANY = None
# The first row that fits decides. The columns are the fields of Evidence.
_TABLE = (
    # gap  user's needs  wrong  explained unstable
    ((True, True, _ANY, _ANY, _ANY, _ANY), Verdict.OUTPUTS_DIFFER),
    ((False, True, _ANY, _ANY, _ANY, _ANY), Verdict.AGREES),
    ((True, False, _ANY, True, _ANY, _ANY), Verdict.OUTPUTS_DIFFER),
    ((True, False, _ANY, False, False, _ANY), Verdict.OUTPUTS_DIFFER),
    ((False, False, True, True, _ANY, _ANY), Verdict.LAYER_DIFFERS),
    ((_ANY, False, _ANY, _ANY, _ANY, True), Verdict.UNCHECKED),
    ((True, False, _ANY, False, True, False), Verdict.EXPLAINED),
    ((False, False, _ANY, _ANY, _ANY, False), Verdict.AGREES),
)


def decide(evidence: Evidence) -> Verdict:
    facts = vars(evidence).values()
    return next(verdict for row, verdict in _TABLE if all(a in (_ANY, b) for a, b in zip(row, facts, strict=True)))
