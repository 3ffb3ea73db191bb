"""Follows the nesting of a JSON stream on its way to the parser, to limit it and to read the top level's values."""

from collections.abc import Sequence
from typing import Any

import ijson
import numpy as np

from .intervals import Array
from .json_repair import Repaired

DEEPEST = 100  # the parser's memory grows with the square of the depth


class TooDeep(Exception):
    """The error for a JSON stream that is nested past the limit."""


class Outline:
    """A second parser gets the stream with its top-level lists emptied, so it never sees a trace's events."""

    def __init__(self, source: Repaired, keys: Sequence[str]) -> None:
        self._source = source
        self._found = {key: ijson.sendable_list() for key in keys}
        self._parsers = [ijson.items_coro(values, key) for key, values in self._found.items()]
        self._depth = 0
        self._in_string = self._in_escape = False
        self._list_depth: int | None = None  # of the list that is being left out

    def value(self, key: str) -> Any:
        """Of a dotted key, once the stream has been read."""
        return next(reversed(self._found[key]), None)

    def read(self, size: int) -> bytes:
        piece = self._source.read(size)
        places, depths = self._brackets(piece)
        if depths.max(initial=0) > DEEPEST:
            raise TooDeep
        if outer := self._less_lists(piece, places[depths <= 2], depths[depths <= 2]):
            for parser in self._parsers:
                parser.send(outer)
        return piece

    def _brackets(self, piece: bytes) -> tuple[Array, Array]:
        """The places of those outside strings, and the depth of what each opens or closes."""
        if self._in_escape and piece:
            piece, self._in_escape = b" " + piece[1:], False
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
            self._in_escape = piece.endswith(b"\\")
        text = np.frombuffer(piece, dtype=np.uint8)
        folded = text | 0x20  # square brackets become curly ones
        quotes = np.flatnonzero(text == ord('"'))
        places = np.flatnonzero((folded == ord("{")) | (folded == ord("}")))
        places = places[np.searchsorted(quotes, places) % 2 == self._in_string]
        closes = folded[places] == ord("}")
        depths = self._depth + np.cumsum(np.where(closes, -1, 1)) + closes
        self._depth += len(places) - 2 * int(closes.sum())
        self._in_string ^= len(quotes) % 2 == 1
        return places, depths

    def _less_lists(self, piece: bytes, places: Array, depths: Array) -> bytes:
        parts, begin = [], 0
        for place, depth in zip(places.tolist(), depths.tolist(), strict=True):
            if self._list_depth is None and piece[place] == ord("["):
                parts.append(piece[begin : place + 1])
                self._list_depth = depth
            elif self._list_depth == depth:
                begin, self._list_depth = place, None
        return b"".join([*parts, piece[begin:] if self._list_depth is None else b""])
