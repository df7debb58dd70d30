"""The grammar of types, attributes, aliases and locations."""

import re
from typing import Any, NamedTuple

from bridge import limits
from bridge.mlir import elements
from bridge.mlir.scanning import STRING, WORD, Scanner, Text, unquote
from bridge.mlir.syntax import Elements, FunctionType, Named, Symbol, TensorType, Type

_NAME = re.compile(rb"[!#]?[A-Za-z_][\w$.]*")
_ALIAS = re.compile(rb"[!#][A-Za-z_][\w$]*")
_PLAIN_TENSOR = re.compile(rb"tensor<[\w?*]+>")
_DIMENSION = re.compile(rb"(\d{1,18}|\?)\s*x")
_UNRANKED = re.compile(rb"\*\s*x")
_NUMBER = re.compile(rb"-?(?:0x[0-9A-Fa-f]{1,32}|\d{1,40}(?:\.\d*(?:[eE][-+]?\d+)?)?)")
_NUMBERS = re.compile(rb'[^<>"]*')
_IN_LOCATION = re.compile(rb"(%s)(\s*:)?|(#[\w$]+)|\bat\b" % STRING.pattern)

Label = list[str | Symbol]  # the names in a location, and the aliases that may hold some


class _Alias(NamedTuple):
    value: Any
    size: int  # of its text, with the aliases in it written out
    depth: int


class AttributeParser(Scanner):
    def __init__(self, text: Text) -> None:
        super().__init__(text)
        self._aliases: dict[str, _Alias] = {}
        self._labels: dict[str, str] = {}
        self._tensors: dict[bytes, TensorType] = {}
        self._unfolded = 0  # the size of the aliases met since the last definition began

    def alias_definition(self) -> None:
        name = self.require(_ALIAS, "the name of an alias")[0].decode()
        self.expect(b"=")
        if (label := self.location()) is not None:
            self._labels[name] = self.resolve(label)
            return
        self.keyword(b"type")  # before LLVM 15
        start, self._unfolded, self.deepest = self.position, 0, 0
        value = self.attribute()
        size = self.position - start + self._unfolded
        if size > limits.MAX_REUSE * len(self.data):
            raise self.text.unsupported(start, f"{name} unfolds to over {limits.MAX_REUSE} times the size of the file")
        self._aliases[name] = _Alias(value, size, self.deepest)

    def location(self) -> Label | None:
        """Reads `loc(...)`, if it stands here. Its aliases may be defined further down."""
        if not self.keyword(b"loc"):
            return None
        if not self.sees(b"("):
            raise self.expected("'('")
        label: Label = []
        for found in _IN_LOCATION.finditer(self.balanced()):
            if found[0] == b"at":  # the callers follow
                break
            if found[3]:
                label.append(Symbol(found[3].decode()))
            elif not found[2] and isinstance(name := unquote(found[1]), str) and not name.endswith(":"):
                label.append(name)  # neither a file, nor the "Relu:" with which TensorFlow notes a node's type
        return label

    def resolve(self, label: Label) -> str:
        names = (part if isinstance(part, str) else self._labels.get(part.name) for part in label)
        return next(filter(None, names), "")

    def type(self) -> Type:
        start = self.position
        if self.sees(b"("):
            return self.function_type()
        if plain := _PLAIN_TENSOR.match(self.data, start):  # most of a file's text is the same few types
            if plain[0] not in self._tensors:
                self.keyword(b"tensor")
                self._tensors[plain[0]] = self._tensor()
            self.move(plain.end())
            return self._tensors[plain[0]]
        found = self._tensor() if self.keyword(b"tensor") else self._named("a type")
        if not isinstance(found, Type):
            raise self.text.invalid(start, "expected a type")
        return found

    def types(self) -> tuple[Type, ...]:
        """One type, or any number in parentheses."""
        return tuple(self.listed(b"(", self.type, b")")) if self.sees(b"(") else (self.type(),)

    def function_type(self) -> FunctionType:
        inputs = self.listed(b"(", self.type, b")")
        self.expect(b"->")
        return FunctionType(tuple(inputs), self.types())

    def _tensor(self) -> TensorType:
        with self.nested():
            self.expect(b"<")
            unranked, sizes = self.match(_UNRANKED), []
            while not unranked and (size := self.match(_DIMENSION)):
                sizes.append(None if size[1] == b"?" else int(size[1]))
            start, element = self.position, self.type()
            if not isinstance(element, Named):
                raise self.text.invalid(start, "expected the type of an element")
            if self.accept(b","):
                self.attribute()  # an encoding, which changes how values are stored but not what they are
            self.expect(b">")
        return TensorType(None if unranked else tuple(sizes), element)

    def _named(self, what: str) -> Any:
        found = self.require(_NAME, what)
        name = found[0].decode()
        if self.position == found.end() and self.sees(b"<"):
            return Named(name, self.balanced().decode(errors="replace"))
        if name[0] not in "!#" or "." in name or name in self._labels:
            return Named(name)
        if name not in self._aliases:
            raise self.text.invalid(found.start(), f"the alias {name} is not defined above")
        alias = self._aliases[name]
        self._unfolded += alias.size
        self.reach(self.depth + alias.depth)
        return alias.value

    def dictionary(self) -> dict[str, Any]:
        entries: dict[str, Any] = {}

        def entry() -> None:
            start, key = self.position, self.name("the name of an attribute")
            if key in entries:
                raise self.text.invalid(start, f"the attribute {key!r} is given twice")
            entries[key] = self.attribute() if self.accept(b"=") else True

        self.listed(b"{", entry, b"}")
        return entries

    def optional_dictionary(self) -> dict[str, Any]:
        return self.dictionary() if self.sees(b"{") and not self.sees(b"{-#") else {}

    def symbol(self) -> Symbol:
        self.expect(b"@")
        return Symbol(self.name("a symbol"))

    def attribute(self) -> Any:
        if self.sees(b'"'):
            value = self.string()
            if self.accept(b":"):
                self.type()
            return value
        if self.sees(b"["):
            return self.listed(b"[", self.attribute, b"]")
        if self.sees(b"{"):
            return self.dictionary()
        if self.sees(b"@"):
            path = [self.symbol().name]
            while self.accept(b"::"):
                path.append(self.symbol().name)
            return Symbol("::".join(path))
        if number := self.match(_NUMBER):
            return self._number(number, self.type() if self.accept(b":") else None)
        if word := self.keyword(b"true", b"false", b"unit"):
            return word != "false"
        if form := self.keyword(b"dense", b"dense_resource", b"opaque", b"sparse"):
            return self._elements(form)
        if self.keyword(b"array"):
            return self._array()
        if self.location() is not None:
            return Named("loc")
        return self.type() if self.sees(b"(") or self.sees(b"tensor<") else self._named("an attribute")

    def _number(self, token: re.Match[bytes], kind: Type | None) -> int | float:
        try:
            return elements.number(token[0], kind)
        except ValueError:
            raise self.text.invalid(token.start(), f"this is not a number of type {kind or 'i64'}") from None

    def _array(self) -> list[int | float]:
        def item() -> int | float:
            word = self.keyword(b"true", b"false")
            return word == "true" if word else self._number(self.require(_NUMBER, "a number"), kind)

        self.expect(b"<")
        kind = Named(self.require(WORD, "the type of an element")[0].decode())
        items = self.separated(item) if self.accept(b":") else []
        self.expect(b">")
        return items

    def _elements(self, form: str) -> Elements:
        """Only finds the end of the values. Weights are most of a file, and are passed over at the speed of memchr."""
        if not self.sees(b"<"):
            raise self.expected("'<'")
        start = self.position + 1
        if self.sees(b'<"0x'):
            end = self.data.find(b'"', start + 1) + 1 or start
        else:
            numbers = _NUMBERS.match(self.data, start)
            end = numbers.end() if numbers else start
        if self.data[end : end + 1] == b">":
            self.move(end + 1)
        else:
            end = start + len(self.balanced())
        self.expect(b":")
        return Elements(form, self.type(), start, end)
