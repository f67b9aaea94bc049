"""A GGUF file's keys, and where its tensors lie. The gguf package reads them."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import Any

import gguf

from vllm_hijack.checkpoint.files import fault_of
from vllm_hijack.core.errors import UnsupportedError

_Kind = gguf.GGUFValueType


class Texts:
    """An array of texts, which is decoded only if it is used."""

    def __init__(self, data: Any) -> None:
        self._data = memoryview(data)

    def bounds(self) -> Iterator[tuple[int, int]]:
        end = 12
        for _ in range(*struct.unpack_from("<Q", self._data, 4)):
            start, end = end + 8, end + 8 + struct.unpack_from("<Q", self._data, end)[0]
            yield start, end

    def __iter__(self) -> Iterator[str]:
        return (str(self._data[start:end], "utf-8", "replace") for start, end in self.bounds())


class _Reader(gguf.GGUFReader):
    """Its base makes arrays of each element, in seconds and 50 MiB for even a small vocabulary."""

    def _get_field_parts(self, start: int, kind: int) -> Any:
        if kind != _Kind.ARRAY:
            return super()._get_field_parts(start, kind)
        data: Any = self.data[int(start) :]
        own, count = struct.unpack_from("<IQ", data)
        if own == _Kind.STRING:
            size = max((end for _, end in Texts(data).bounds()), default=12)
            return size, [Texts(data)], [0], [_Kind.ARRAY]
        values = self._get(int(start) + 12, self.gguf_scalar_to_np[_Kind(own)], count)
        return 12 + values.nbytes, [values], [0], [_Kind.ARRAY]


class Header:
    def __init__(self, path: str) -> None:
        self.path = path
        try:
            reader = _Reader(path)
        except Exception as error:  # numpy's, of several kinds
            if found := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
                raise self.refusal(f"tensors of type number {found[1]}", "Q4_K or Q8_0") from None
            raise UnsupportedError(f"The weights file {path} {fault_of(path, error)}") from None
        self.values = {own.name: _value(own) for own in reader.fields.values()}
        self.entries = {own.name: own for own in reader.tensors}

    def refusal(self, what: str, instead: str) -> UnsupportedError:
        return UnsupportedError(
            f"The GGUF file {self.path} has {what}, which the portable runtime can't read. Use a "
            f"file with {instead}."
        )


def _value(field: Any) -> Any:
    part = field.parts[-1]
    if field.types == [_Kind.STRING]:
        return bytes(part).decode(errors="replace")
    return part if field.types == [_Kind.ARRAY] else part[0].item()
