"""Convert edge-ML models through ONNX, and run both ends to show that they agree."""

import importlib
from typing import TYPE_CHECKING, Any

from bridge.errors import (
    BridgeError,
    InvalidModelError,
    UncheckedError,
    UnsupportedError,
    UsageError,
    VerificationError,
)

if TYPE_CHECKING:
    from bridge.checking.report import Report
    from bridge.commands.convert import Conversion, convert, to_onnx
    from bridge.commands.inspect import Inspection, inspect
    from bridge.commands.run import Results, run
    from bridge.commands.verify import verify

__version__ = "0.1.0"
__all__ = [
    "BridgeError",
    "Conversion",
    "Inspection",
    "InvalidModelError",
    "Report",
    "Results",
    "UncheckedError",
    "UnsupportedError",
    "UsageError",
    "VerificationError",
    "convert",
    "inspect",
    "run",
    "to_onnx",
    "verify",
]

# Imported on first use, so that `bridge --help` and the worker process start fast.
_HOMES = {
    "Conversion": "commands.convert",
    "Inspection": "commands.inspect",
    "Report": "checking.report",
    "Results": "commands.run",
    "convert": "commands.convert",
    "inspect": "commands.inspect",
    "run": "commands.run",
    "to_onnx": "commands.convert",
    "verify": "commands.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bridge' has no attribute {name!r}")
    return getattr(importlib.import_module(f"bridge.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
