"""The profiler doesn't always write valid JSON. This mends the stream on its way to the parser."""

import re

from .files import Reader

_NOT_A_NUMBER = re.compile(rb":[ -]*(?:inf|nan|Infinity|NaN)(?=[,} ])")  # such as a kernel's "blocks per SM"
_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)
_LONGEST_VALUE = 2**24


class Repaired:
    """Names may also hold control characters, or bytes that are not UTF-8."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._rest = b""

    def read(self, size: int) -> bytes:
        """Pieces end at commas, so that no number or character is split. One may be longer than ``size``."""
        piece = b""
        while size and not piece:
            data = self._reader.read(size)
            whole = self._rest + data
            end = whole.rfind(b",") + 1 if data and len(whole) < _LONGEST_VALUE else len(whole)
            piece, self._rest = whole[:end], whole[end:]
            if not data:
                break
        piece = _NOT_A_NUMBER.sub(b": null", piece.translate(_CONTROLS_TO_SPACES))
        return piece if piece.isascii() else piece.decode(errors="replace").encode()
