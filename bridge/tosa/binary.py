"""The flatbuffer encoding of a document."""

import struct
from typing import Any

import numpy as np

from bridge import flatbuffer
from bridge.errors import InvalidModelError
from bridge.flatbuffer import Bytes, Table
from bridge.tosa import versions
from bridge.tosa.schema import CURRENT, IDENTIFIER, NUMBER_VECTORS, SCALARS, Document, Schema
from bridge.tosa.versions import Version

_ALIGNMENT = 8  # of tensor data


def recognises(data: Bytes) -> bool:
    return flatbuffer.identifier(data) == IDENTIFIER


def decode(data: Bytes) -> tuple[Version, Document]:
    root = flatbuffer.root(data)
    stamp = root.table(0)
    if stamp is None:
        raise InvalidModelError("the file is damaged: it states no TOSA version")
    version = versions.stated(*(stamp.scalar(slot, code, None) for slot, code in enumerate("iii?")))
    schema = version.schema
    if not stamp.has(1) and any(region.slots > 2 for region in root.tables(1)):  # blocks where 0.60 has regions
        raise versions.before_regions()
    if version.major == 1 and version.draft and _has_early_numbering(root):
        raise versions.early_draft(version)
    return version, _read_table(schema, "TosaGraph", root)


def _has_early_numbering(root: Table) -> bool:
    """1.x gave blocks a list of shapes, and each operator an attribute table numbered like itself."""
    blocks = [block for region in root.tables(1) for block in region.tables(1)]
    if root.has(2) or any(block.has(5) for block in blocks):
        return False
    identity = CURRENT.enums["Op"].index("IDENTITY")  # reads and writes variables under their attributes
    codes = [(op.scalar(0, "I"), op.scalar(1, "B")) for block in blocks for op in block.tables(1)]
    return any(opcode != attribute and not (opcode == identity and attribute > identity) for opcode, attribute in codes)


def _read_table(schema: Schema, name: str, table: Table | None) -> Document:
    if table is None:
        return schema.empty(name)
    document: Document = {}
    for slot, (field, kind) in enumerate(schema.tables[name].items()):
        if kind == "union":
            member = document["attribute_type"]
            document[field] = _read_table(schema, member, table.table(slot)) if schema.is_member(member) else {}
        else:
            document[field] = _read_field(schema, kind, table, slot)
    return document


def _read_field(schema: Schema, kind: str, table: Table, slot: int) -> Any:
    if kind in schema.enums:
        return schema.enum_name(kind, table.scalar(slot, SCALARS.get(kind, "I")))
    if kind in SCALARS:
        return table.scalar(slot, SCALARS[kind], schema.default(kind))
    if kind in NUMBER_VECTORS:
        return table.numbers(slot, NUMBER_VECTORS[kind])
    if kind in schema.tables:
        return _read_table(schema, kind, table.table(slot))
    if kind == "bytes":
        return table.vector(slot, np.uint8)
    if kind == "string":
        return table.string(slot)
    if kind == "[string]":
        return table.strings(slot)
    return [_read_table(schema, kind[1:-1], element) for element in table.tables(slot)]


def encode(document: Document, cap: int, schema: Schema = CURRENT) -> list[Bytes]:
    """The file in pieces, its tensor data uncopied. That data goes after a flatbuffer which would exceed `cap`."""
    pieces = _Encoder(schema, trailing=False).file(document, cap)
    return pieces or _Encoder(schema, trailing=True).file(document, cap)


class _Encoder:
    """Writes front to back, a table before what it points to, so that all tensor data can come last."""

    def __init__(self, schema: Schema, trailing: bool) -> None:
        self.schema = schema
        self.trailing = trailing
        self.head = bytearray(bytes(4) + IDENTIFIER)
        self.tensor_data: list[tuple[int, np.ndarray]] = []  # each with the position of the field that locates it

    def file(self, document: Document, cap: int) -> list[Bytes]:
        """No pieces if the data is to be inside the flatbuffer and does not fit."""
        self.link(0, self.table("TosaGraph", document))
        pieces: list[Bytes] = [self.head]
        end = len(self.head)
        for field, data in self.tensor_data:
            if not self.trailing and end + 2 * _ALIGNMENT + data.size > cap:
                return []
            length = b"" if self.trailing else struct.pack("<I", data.size)
            prefix = bytes(-(end + len(length)) % _ALIGNMENT) + length
            end += len(prefix)
            if self.trailing:
                struct.pack_into("<Q", self.head, field, end)
            else:
                self.link(field, end - len(length))
            pieces += [prefix, data.data]
            end += data.size
        return pieces

    def append(self, data: bytes, alignment: int, lead: int = 0) -> int:
        """Add data so that its byte number `lead` is aligned, and say where it starts."""
        self.head += bytes(-(len(self.head) + lead) % alignment) + data
        return len(self.head) - len(data)

    def link(self, field: int, target: int) -> None:
        struct.pack_into("<I", self.head, field, target - field)

    def table(self, name: str, values: Document) -> int:
        has_data = name == "TosaTensor" and values["data"].size > 0
        if has_data and self.trailing:
            start, fields = self.fields(name, values | {"offset": 0, "size": values["data"].size})
            self.tensor_data.append((fields["offset"], values["data"]))
            values = values | {"data": values["data"][:0]}
        else:
            start, fields = self.fields(name, values)
        for field, position in fields.items():
            kind = self.schema.tables[name][field]
            if field == "data" and has_data and not self.trailing:
                self.tensor_data.append((position, values[field]))
            elif kind not in SCALARS and kind not in self.schema.enums:
                self.link(position, self.child(values["attribute_type"] if kind == "union" else kind, values[field]))
        return start

    def fields(self, name: str, values: Document) -> tuple[int, dict[str, int]]:
        """Write a table's vtable and scalars, leaving room for its offsets. Gives its position and its fields'."""
        body, offsets = bytearray(4), {}
        kinds = self.schema.tables[name]
        for field, kind in kinds.items():
            if field in values:
                packed = self.scalar(kind, values[field])
                body += bytes(-len(body) % len(packed))
                offsets[field] = len(body)
                body += packed
        slots = [offsets.get(field, 0) for field in kinds]
        vtable = self.append(struct.pack(f"<{len(slots) + 2}H", 4 + 2 * len(slots), len(body), *slots), 2)
        start = self.append(bytes(body), 8)
        struct.pack_into("<i", self.head, start, start - vtable)
        return start, {field: start + offset for field, offset in offsets.items()}

    def scalar(self, kind: str, value: Any) -> bytes:
        if kind in self.schema.enums:
            return struct.pack("<" + SCALARS.get(kind, "I"), self.schema.enums[kind].index(value))
        return struct.pack("<" + SCALARS[kind], value) if kind in SCALARS else bytes(4)

    def child(self, kind: str, value: Any) -> int:
        if kind in self.schema.tables:
            return self.table(kind, value)
        if kind == "string":
            text = value.encode()
            return self.append(struct.pack("<I", len(text)) + text + b"\0", 4)
        length = struct.pack("<I", len(value))
        if kind == "bytes":
            return self.append(length + value.tobytes(), _ALIGNMENT, lead=4)
        if kind in NUMBER_VECTORS:
            return self.append(length + np.array(value, NUMBER_VECTORS[kind]).tobytes(), 4)
        start = self.append(length + bytes(4 * len(value)), 4)
        for index, element in enumerate(value, 1):
            self.link(start + 4 * index, self.child(kind[1:-1], element))
        return start
