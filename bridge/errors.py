"""The ways a conversion can fail through no fault of bridge. Any other exception is a bug."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from bridge.checking.report import Report


class BridgeError(Exception):
    """bridge could not do what was asked, and wrote nothing."""


class UsageError(BridgeError, ValueError):
    """An option, or the place to write to, does not fit the request."""


class InvalidModelError(BridgeError):
    """The source is missing, damaged, or breaks the rules of its format."""


class Blocker(NamedTuple):
    """A source operator that cannot be converted."""

    operator: str
    name: str
    location: str
    reason: str


class UnsupportedError(BridgeError):
    """The source is valid, but bridge or the target cannot express it. `blockers` lists the operators at fault."""

    def __init__(self, message: str, blockers: Sequence[Blocker] = ()) -> None:
        super().__init__(message)
        self.blockers = list(blockers)


class UncheckedError(UnsupportedError):
    """The converted model could not be checked, which says nothing about whether it is right. `report` says why."""

    def __init__(self, message: str, report: "Report | None" = None) -> None:
        super().__init__(message)
        self.report = report


class VerificationError(BridgeError):
    """The converted model does not compute what the source does. `report` holds the measurements."""

    def __init__(self, message: str, report: "Report | None" = None) -> None:
        super().__init__(message)
        self.report = report
