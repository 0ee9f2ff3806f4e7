"""TFRecord files of `tf.train.Example` messages, read without TensorFlow."""

from __future__ import annotations

import functools
import struct
from pathlib import Path
from typing import Any

import numpy as np

from lazyclip._importers.limits import MAX_ARRAY_BYTES
from lazyclip._importers.source import library
from lazyclip.errors import InvalidVideoError

_HEADER, _CHECK = struct.Struct("<QI"), struct.Struct("<I")

# For each message, its fields from number 1: name, type, and whether it repeats. A packed list of
# floats is declared as bytes, which it is on the wire, so that NumPy takes it whole.
_MESSAGES = {
    "Example": [("features", "Features", False)],
    "Features": [("entries", "Entry", True)],
    "Entry": [("key", "string", False), ("value", "Feature", False)],
    "Feature": [("strings", "Bytes", False), ("floats", "Bytes", False), ("ints", "Ints", False)],
    "Bytes": [("items", "bytes", True)],
    "Ints": [("items", "int64", True)],
}


@functools.cache
def _example_class() -> Any:
    descriptors = library("google.protobuf.descriptor_pb2")
    kinds, file = descriptors.FieldDescriptorProto, descriptors.FileDescriptorProto(name="example")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field, kind, repeats) in enumerate(fields, 1):
            label = kinds.LABEL_REPEATED if repeats else kinds.LABEL_OPTIONAL
            added = message.field.add(name=field, number=number, label=label)
            if kind in _MESSAGES:
                added.type, added.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = getattr(kinds, f"TYPE_{kind.upper()}")
    return library("google.protobuf.message_factory").GetMessages([file])["Example"]


def _masked_crc(data: bytes) -> int:
    crc = library("google_crc32c").value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def records(path: Path, most: int) -> list[tuple[int, int]]:
    """The offset and size of each payload, up to the first record that is cut or damaged."""
    found: list[tuple[int, int]] = []
    end = path.stat().st_size
    with path.open("rb", buffering=0) as file:
        while len(found) < most and file.tell() + _HEADER.size <= end:
            header = file.read(_HEADER.size)
            size, check = _HEADER.unpack(header)
            if check != _masked_crc(header[:8]) or file.tell() + size + _CHECK.size > end:
                break
            found.append((file.tell(), size))
            file.seek(size + _CHECK.size, 1)
    return found


def read_example(path: Path, offset: int, size: int) -> dict[str, Any]:
    """By key: a list of byte strings, or a flat array of float32 or int64."""
    MAX_ARRAY_BYTES.check(size, f"A record of {path}")
    with path.open("rb") as file:
        file.seek(offset)
        payload, (check,) = file.read(size), _CHECK.unpack(file.read(_CHECK.size))
    if check != _masked_crc(payload):
        raise InvalidVideoError(f"its record in {path.name} fails its checksum")
    found: dict[str, Any] = {}
    for entry in _example_class().FromString(payload).features.entries:
        if entry.value.HasField("floats"):
            found[entry.key] = np.frombuffer(b"".join(entry.value.floats.items), "<f4")
        elif entry.value.HasField("ints"):
            found[entry.key] = np.array(entry.value.ints.items, np.int64)
        else:
            found[entry.key] = list(entry.value.strings.items)
    return found
