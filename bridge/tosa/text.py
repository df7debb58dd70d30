"""The JSON encoding of a document: strict, or with the bare keys and enum names that flatc prints."""

import json
import re
import reprlib
from typing import Any

import numpy as np

from bridge.errors import InvalidModelError
from bridge.flatbuffer import Bytes
from bridge.tosa import versions
from bridge.tosa.schema import CURRENT, LEGACY, Document, Schema
from bridge.tosa.versions import Version

_OPENING = re.compile(
    rb'(\xef\xbb\xbf)?\s*\{\s*"?(version|regions|blocks|software_version|compatibility)"?\s*:\s*[\[{]'
)
_STRING_OR_WORD = re.compile(r'"(?:[^"\\]++|\\.)*+"?|\b(?!(?:true|false|null)\b)([A-Za-z_]\w*)', re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell half of a pair, which UTF-8 cannot
_RANGES = {"int16": (-(2**15), 2**15), "int32": (-(2**31), 2**31), "uint32": (0, 2**32), "uint64": (0, 2**64)}
_RENAMED = {"identifier": "operator_name", "config": "domain_name"}  # CUSTOM's fields until 0.80.0
# Stamps of the writer, and the details of block scaling, which `scale_type` alone gives away.
_UNUSED = {"software_version", "compatibility", "scale_data", "block_shape", "scale_offset", "scale_size"}


def recognises(data: Bytes) -> bool:
    return _OPENING.match(data) is not None


def encode(document: Document) -> str:
    return json.dumps(document, default=np.ndarray.tolist) + "\n"


def decode(data: Bytes) -> tuple[Version, Document]:
    try:
        text = _with_words_quoted(str(data, "utf-8-sig"))
        tree = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidModelError(f"the file is not valid JSON: {error}") from None
    if "blocks" in tree:
        raise versions.before_regions()
    stamp = _table(CURRENT, "Version", tree.get("version"), "version")
    version = versions.stated(*(value if field in tree["version"] else None for field, value in stamp.items()))
    if version.schema is CURRENT and version.draft and _has_early_attributes(text):
        raise versions.early_draft(version)
    return version, _table(version.schema, "TosaGraph", tree, "")


def _with_words_quoted(text: str) -> str:
    return _STRING_OR_WORD.sub(lambda match: f'"{match[1]}"' if match[1] else match[0], text)


def _has_early_attributes(text: str) -> bool:
    used = set(re.findall(r'"attribute_type"\s*:\s*"(\w+)"', text))
    return bool(used & (LEGACY.tables.keys() - CURRENT.tables.keys()))


def _table(schema: Schema, name: str, tree: Any, path: str) -> Document:
    if not isinstance(tree, dict):
        raise _mismatch(path, "an object", tree)
    kinds = schema.tables[name]
    given = {_RENAMED.get(key, key): value for key, value in tree.items() if key not in _UNUSED and value is not None}
    if unknown := given.keys() - kinds.keys():
        raise InvalidModelError(
            f"{path or 'the file'} has the field {min(map(str, unknown))!r}, which a {name} does not have"
        )
    document: Document = {}
    for field, kind in kinds.items():
        place = f"{path}.{field}".lstrip(".")
        if kind == "union":
            member = document["attribute_type"]
            document[field] = _table(schema, member, given.get(field, {}), place) if schema.is_member(member) else {}
        else:
            document[field] = _value(schema, kind, given[field], place) if field in given else schema.default(kind)
    return document


def _value(schema: Schema, kind: str, value: Any, path: str) -> Any:
    if kind in schema.tables:
        return _table(schema, kind, value, path)
    if isinstance(value, list) and kind == "bytes":
        try:
            return np.frombuffer(bytes(value), np.uint8)
        except (TypeError, ValueError):
            raise _mismatch(path, "numbers from 0 to 255", value) from None
    if isinstance(value, list) and kind.startswith("["):
        return tuple(_value(schema, kind[1:-1], item, f"{path}[{index}]") for index, item in enumerate(value))
    if type(value) is int and kind in schema.enums:
        return schema.enum_name(kind, value)
    if type(value) is int and kind in _RANGES and _RANGES[kind][0] <= value < _RANGES[kind][1]:
        return value
    if type(value) is bool and kind == "bool":
        return value
    if type(value) is str and (kind == "string" or kind in schema.enums) and not _SURROGATE.search(value):
        return value
    raise _mismatch(path, kind, value)


def _mismatch(path: str, expected: str, value: Any) -> InvalidModelError:
    return InvalidModelError(f"{path} should be {expected}, not {reprlib.repr(value)}")
