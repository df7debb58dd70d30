"""A cursor in MLIR text. There is no token list, since `1x6xf32` and `0x1F` split differently by context."""

import bisect
import contextlib
import functools
import mmap
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from bridge import limits
from bridge.errors import InvalidModelError, UnsupportedError

Item = TypeVar("Item")
Bytes = bytes | mmap.mmap

MAX_DEPTH = 2 * limits.MAX_NESTING  # of regions, lists, dictionaries and types together
STRING = re.compile(rb'"[^"\\\n]*(?:\\.[^"\\\n]*)*"')
WORD = re.compile(rb"[A-Za-z_][\w$.]*")

_BLANK = re.compile(rb"\s*(?://[^\n]*\s*)*")
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_ESCAPED = {b"n": b"\n", b"t": b"\t", b'"': b'"', b"\\": b"\\"}
_BRACKET = re.compile(rb'->|>=|[<>()\[\]{}"]')
_CLOSERS = {b"<": b">", b"(": b")", b"[": b"]", b"{": b"}"}
_BOM = b"\xef\xbb\xbf"
_SHOWN = 60  # bytes on each side of a fault: a line of weights has millions


class Text:
    """A file's bytes, and the way to point at a place in them."""

    def __init__(self, data: Bytes, name: str) -> None:
        self.data = data
        self.name = name
        self.start = len(_BOM) if data[:3] == _BOM else 0

    @functools.cached_property
    def _line_starts(self) -> list[int]:
        starts = [self.start]
        while end := self.data.find(b"\n", starts[-1]) + 1:
            starts.append(end)
        return starts

    def line(self, offset: int) -> int:
        return bisect.bisect_right(self._line_starts, offset)

    def point(self, offset: int, message: str) -> str:
        """`message` with the file, line and column, then the line itself with a mark under the place."""
        line = self.line(offset)
        start = self._line_starts[line - 1]
        before = "..." * (offset - start > _SHOWN) + _visible(self.data[max(start, offset - _SHOWN) : offset])
        rest = self.data[offset : offset + _SHOWN + 1].partition(b"\n")[0].rstrip(b"\r")
        after = _visible(rest[:_SHOWN]) + "..." * (len(rest) > _SHOWN)
        return f"{self.name}:{line}:{offset - start + 1}: {message}\n  {before}{after}\n  {' ' * len(before)}^"

    def invalid(self, offset: int, message: str) -> InvalidModelError:
        return InvalidModelError(self.point(offset, message))

    def unsupported(self, offset: int, message: str) -> UnsupportedError:
        return UnsupportedError(self.point(offset, message))


def _visible(raw: bytes) -> str:
    return "".join(character if character.isprintable() else " " for character in raw.decode(errors="replace"))


def unquote(quoted: bytes) -> str | bytes:
    """A string literal's value: bytes where it is not UTF-8."""
    raw = _ESCAPE.sub(lambda m: bytes([int(m[1], 16)]) if len(m[1]) == 2 else _ESCAPED.get(m[1], m[0]), quoted[1:-1])
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw


class Scanner:
    """`position` is always at the start of a token, or at the end."""

    def __init__(self, text: Text) -> None:
        self.text = text
        self.data = text.data
        self.depth = self.deepest = 0
        self.move(text.start)

    def move(self, offset: int) -> None:
        blank = _BLANK.match(self.data, offset)
        assert blank is not None
        self.position: int = blank.end()

    @property
    def at_end(self) -> bool:
        return self.position == len(self.data)

    def expected(self, what: str) -> InvalidModelError:
        return self.text.invalid(self.position, f"expected {what}" + ", but the file ends here" * self.at_end)

    def sees(self, token: bytes) -> bool:
        return self.data[self.position : self.position + len(token)] == token

    def accept(self, token: bytes) -> bool:
        if found := self.sees(token):
            self.move(self.position + len(token))
        return found

    def expect(self, token: bytes) -> None:
        if not self.accept(token):
            raise self.expected(f"'{token.decode()}'")

    def match(self, pattern: re.Pattern[bytes]) -> re.Match[bytes] | None:
        if found := pattern.match(self.data, self.position):
            self.move(found.end())
        return found

    def require(self, pattern: re.Pattern[bytes], what: str) -> re.Match[bytes]:
        if found := self.match(pattern):
            return found
        raise self.expected(what)

    def keyword(self, *words: bytes) -> str | None:
        found = WORD.match(self.data, self.position)
        if found is None or found[0] not in words:
            return None
        self.move(found.end())
        return found[0].decode()

    def string(self) -> str | bytes:
        return unquote(self.require(STRING, "a string that ends on its line")[0])

    def name(self, what: str) -> str:
        """A bare word or a string."""
        if not self.sees(b'"'):
            return self.require(WORD, what)[0].decode()
        value = self.string()
        return value if isinstance(value, str) else value.decode(errors="replace")

    def listed(self, opener: bytes, item: Callable[[], Item], closer: bytes) -> list[Item]:
        """Items between brackets, with commas."""
        with self.nested():
            self.expect(opener)
            if self.accept(closer):
                return []
            items = self.separated(item)
            if not self.accept(closer):
                raise self.expected(f"',' or '{closer.decode()}'")
        return items

    def separated(self, item: Callable[[], Item]) -> list[Item]:
        items = [item()]
        while self.accept(b","):
            items.append(item())
        return items

    def balanced(self) -> bytes:
        """What stands between the bracket here and its partner, unread."""
        start = offset = self.position
        closers: list[bytes] = []
        while found := _BRACKET.search(self.data, offset):
            token, offset = found[0], found.end()
            if token == b'"':
                self.position = found.start()
                offset = self.require(STRING, "a string that ends on its line").end()
            elif token in _CLOSERS:
                closers.append(_CLOSERS[token])
            elif len(token) == 1:
                if token != closers[-1]:
                    raise self.text.invalid(found.start(), f"expected '{closers[-1].decode()}'")
                closers.pop()
                if not closers:
                    self.move(offset)
                    return self.data[start + 1 : offset - 1]
        raise self.text.invalid(start, "this bracket is still open where the file ends")

    def reach(self, depth: int) -> None:
        """`deepest` tells how much nesting an alias brings to the places that use it."""
        if depth > MAX_DEPTH:
            raise self.text.unsupported(self.position, f"the text is nested deeper than bridge's limit of {MAX_DEPTH}")
        self.deepest = max(self.deepest, depth)

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        self.depth += 1
        self.reach(self.depth)
        yield
        self.depth -= 1
