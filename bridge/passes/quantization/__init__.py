"""Passes between the three forms of a quantized operator: QDQ, integer and float."""
