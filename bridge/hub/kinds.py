"""Families of hub operators that passes and backends treat alike."""

UNARY = frozenset(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus
    Softsign Sqrt Tan Tanh ThresholdedRelu CountLeadingZeros RoundCast SiLU""".split()  # noqa: SIM905
)
COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
BROADCASTING = COMPARISONS | frozenset(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or PRelu Pow Sub Sum Where Xor
    MulShift Rescale ShiftLeft ShiftRight""".split()  # noqa: SIM905
)
# Elementwise in the first input; the others are parameters, with no axes of their own.
PARAMETERIZED = frozenset({"Clip", "Lookup", "Table"})
ELEMENTWISE = UNARY | BROADCASTING | PARAMETERIZED

REDUCTIONS = frozenset(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare""".split()  # noqa: SIM905
)
CONVOLUTIONS = frozenset({"Conv", "ConvTranspose", "IntConv", "IntConvTranspose"})

# The operators that only move data, from the narrowest family to the widest.
RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
REARRANGING = RESHAPES | {"Identity", "Transpose"}  # the result has each element once
MOVES = REARRANGING | frozenset(
    "Concat DepthToSpace Expand Gather GatherElements GatherND Pad Slice SpaceToDepth Split Tile".split()  # noqa: SIM905
)
PICKS = frozenset({"Clip", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin"})  # these choose an element by its size
# Each element of the result is one of an operand, so they give the same on quantized values as on real ones.
SELECTING = MOVES | PICKS
