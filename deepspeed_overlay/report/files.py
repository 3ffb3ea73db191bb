"""Finds the recordings among the user's paths, by their content, and opens them."""

import codecs
import contextlib
import enum
import gzip
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .errors import HOW_TO_SNAPSHOT, HOW_TO_TRACE, ReportError


class Kind(enum.Enum):
    """The kind of a recording."""

    TRACE = "trace"
    SNAPSHOT = "snapshot"


LIMIT_BYTES = {Kind.TRACE: 10 * 10**9, Kind.SNAPSHOT: 10**9}  # uncompressed
ADVICE = {Kind.TRACE: HOW_TO_TRACE, Kind.SNAPSHOT: HOW_TO_SNAPSHOT}

_HEAD_BYTES = 2**20
_GZIP_RATIO = 10  # both kinds shrink at least this much
_RECORDERS_NAME = re.compile(r"(?P<run>(stock-)?\d{8}-\d{6})-rank(?P<rank>\d+)\.")
_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile)


class Reader:
    """Reads a recording once, within its limit."""

    def __init__(self, path: Path, kind: Kind, stream: Any) -> None:
        self._path, self._kind, self._stream = path, kind, stream
        self._count = 0

    def read(self, size: int) -> bytes:
        data: bytes = self._stream.read(size)
        if self._count == 0:
            data = data.removeprefix(codecs.BOM_UTF8)
        self._count += len(data)
        if self._count > LIMIT_BYTES[self._kind]:
            raise _too_large(self._path, self._kind)
        return data


def find_recordings(paths: Sequence[Path]) -> dict[Kind, list[Path]]:
    """A folder stands for the recordings in it, or failing that under it. Its other files are passed over."""
    found: dict[Path, Kind] = {}
    for path in paths:
        if path.is_dir():
            inside = _recordings_among(path.iterdir()) or _recordings_among(path.rglob("*"))
            if not inside:
                raise ReportError(f"{path} holds no trace and no snapshot. {HOW_TO_TRACE} {HOW_TO_SNAPSHOT}")
            found |= inside
        elif kind := _kind_of(path):
            found[path.resolve()] = kind
        else:
            raise ReportError(f"{path} is neither a trace nor a memory snapshot. {HOW_TO_TRACE} {HOW_TO_SNAPSHOT}")
    for path, kind in found.items():
        if path.stat().st_size * (_GZIP_RATIO if _is_gzipped(path) else 1) > LIMIT_BYTES[kind]:
            raise _too_large(path, kind)
    _refuse_several_runs(list(found))
    return {kind: [path for path in found if found[path] is kind] for kind in Kind}


def _refuse_several_runs(paths: Sequence[Path]) -> None:
    """Or the time might come from one, and the memory from another."""
    runs: dict[str, str] = {}
    for name in filter(None, (_RECORDERS_NAME.match(path.name) for path in paths)):
        if (other := runs.setdefault(name["rank"], name["run"])) != name["run"]:
            raise ReportError(
                f"These recordings are of several runs, such as {other} and {name['run']}. "
                "Name the files of one. To compare two, give the other's after --baseline."
            )


@contextlib.contextmanager
def opened(path: Path, kind: Kind) -> Iterator[Reader]:
    """Shows a progress bar on the terminal once the reading has taken a second."""
    size = path.stat().st_size
    with (
        path.open("rb") as file,
        tqdm.wrapattr(file, "read", size, desc=path.name, delay=1, leave=False, disable=None) as raw,
    ):
        try:
            yield Reader(path, kind, gzip.GzipFile(fileobj=raw, mode="rb") if _is_gzipped(path) else raw)
        except _DAMAGE as error:
            raise damaged(path, kind, error) from error


def damaged(path: Path, kind: Kind, error: Exception) -> ReportError:
    detail = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return ReportError(f"{path} is cut short or damaged ({detail}). Let the job finish writing it. {ADVICE[kind]}")


def head_of(path: Path) -> bytes:
    """How the content begins, less any leading space."""
    return b"".join(_chunks(path, _HEAD_BYTES)).removeprefix(codecs.BOM_UTF8).lstrip()


def _chunks(path: Path, enough: int) -> Iterator[bytes]:
    # A file that is cut short is reported when it is read.
    with gzip.open(path) if _is_gzipped(path) else path.open("rb") as file, contextlib.suppress(*_DAMAGE):
        while enough > 0 and (chunk := file.read1(_HEAD_BYTES)):
            enough -= len(chunk)
            yield chunk


def _has_trace_keys(path: Path) -> bool:
    """They may come after other keys of any size."""
    text = b""
    for chunk in _chunks(path, LIMIT_BYTES[Kind.TRACE]):
        text = text[-32:] + chunk
        if b'"traceEvents"' in text or b'"deviceProperties"' in text:
            return True
    return False


def _recordings_among(paths: Iterator[Path]) -> dict[Path, Kind]:
    kinds = {path.resolve(): _kind_of(path, strict=True) for path in sorted(paths) if path.is_file()}
    return {path: kind for path, kind in kinds.items() if kind}


def _kind_of(path: Path, strict: bool = False) -> Kind | None:
    """With ``strict``, other JSON files and other pickles don't count."""
    head = head_of(path)
    if head.startswith(b"{"):
        return Kind.TRACE if not strict or _has_trace_keys(path) else None
    if head.startswith(b"["):
        return Kind.TRACE if not strict or b'"ph"' in head else None
    if head.startswith(b"\x80"):
        return Kind.SNAPSHOT if not strict or b"segments" in head[:256] else None
    return None


def _is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def _too_large(path: Path, kind: Kind) -> ReportError:
    limit = LIMIT_BYTES[kind] / 10**9
    return ReportError(
        f"{path} is past the limit for a {kind.value}: {limit:g} GB, or {limit / _GZIP_RATIO:g} GB gzipped. "
        "Record fewer steps; two or three are enough."
    )
