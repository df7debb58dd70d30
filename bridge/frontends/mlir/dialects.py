"""Which dialect a file is in, and what to tell those who bring another."""

from collections import Counter

from bridge.errors import UnsupportedError
from bridge.mlir import executor_forms, forms, tosa_forms
from bridge.mlir.parsing import UnknownFormError, parse
from bridge.mlir.program import Program, program_of
from bridge.mlir.scanning import Bytes

_FORMS = forms.FORMS | tosa_forms.FORMS | executor_forms.FORMS
_TENSORFLOW = ("tf", "tf_executor")
_NEUTRAL = ("func.func", "func.call", "func.return", "arith.constant", *forms.RETYPING)
_KINDS_SHOWN = 8
_READ = "bridge reads the tosa and tf dialects"
_FROM_XLA = "export the model as TFLite, or as the tf dialect without XLA"
_WAYS_OUT = {
    "tfl": "give bridge the .tflite file itself",
    "onnx": "give bridge the .onnx file itself",
    "torch": 'export the model with torch-mlir\'s output_type="tosa", or as ONNX',
    "tf_executor": "its loops and branches were taken apart; freeze the function with lower_control_flow=False",
    "tf_saved_model": "freeze the model with convert_variables_to_constants_v2, and print that function",
    **dict.fromkeys(("stablehlo", "mhlo", "chlo", "vhlo"), _FROM_XLA),
}
_OTHERWISE = "print the model before it is lowered further, or export it as TOSA, TFLite or ONNX"


def read_program(data: Bytes, name: str, entry: str | None) -> Program:
    try:
        document = parse(data, name, _FORMS)
    except UnknownFormError as error:
        op = error.operation
        advice = "express tf.switch_case with tf.cond" if op.name.endswith("SwitchN") else _advice(op.dialect)
        raise error.text.unsupported(op.offset, f"{op.name} cannot be converted: {advice}") from None
    return program_of(document, entry)


def is_tensorflow(program: Program) -> bool:
    """Whether the entry is in the TF dialect, and not in TOSA. Refuses any other, and a mixture."""
    operations = [op for op in program.operations() if op.name not in _NEUTRAL]
    dialects = {op.dialect for op in operations}
    if not dialects:  # only the module's notes tell
        return any("tf.versions" in op.attributes for op in program.document.operations)
    expected = ("tosa",) if "tosa" in dialects else _TENSORFLOW
    if foreign := [op for op in operations if op.dialect not in expected]:
        counts = Counter(op.name for op in foreign)
        listed = ", ".join(f"{name} ({count}x)" for name, count in counts.most_common(_KINDS_SHOWN))
        if len(counts) > _KINDS_SHOWN:
            listed += ", ..."
        first = foreign[0]
        partly = expected == ("tosa",) and first.dialect in (*_TENSORFLOW, "tfl")
        advice = "TOSA's converter left them behind; give bridge its source" if partly else _advice(first.dialect)
        raise UnsupportedError(program.document.text.point(first.offset, f"{listed} cannot be converted: {advice}"))
    return expected == _TENSORFLOW


def _advice(dialect: str) -> str:
    way_out = _WAYS_OUT.get(dialect, _OTHERWISE)
    return way_out if dialect == "tf_executor" else f"{_READ}; {way_out}"
