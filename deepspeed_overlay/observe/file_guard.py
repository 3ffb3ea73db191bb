"""Keeps a Python process under ``ds_overlay compare`` from changing the user's files, and lists those it creates."""

import builtins
import contextlib
import functools
import io
import os
import pathlib
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import TRIAL_VARIABLE

_LEFT_ALONE = re.compile(
    r"^/(dev|proc)/|\.(lock|pyc(\.\d+)?)$|/(__pycache__|\.cache/(huggingface|torch)|\.triton|torch_extensions"
    r"|(torchinductor_|models--|datasets--|pymp-)[^/]+|zero_stage_3/(optimizer|\w*params))(/|$)"
)
_FOLDER = Path(os.path.realpath(os.environ.get(TRIAL_VARIABLE, "")))
_SCRATCH_PREFIX = f"discarded-{os.urandom(8).hex()}-"
created_here: set[Path] = set()  # by this process


def list_file(folder: Path) -> Path:
    """Only compare's own node has one. A path that is new on another node may be a file of the user's on this one."""
    return folder / f"created-on-{os.uname().nodename}"


def listed(folder: Path) -> set[Path]:
    names = list_file(folder).read_bytes().split(b"\0")[:-1] if list_file(folder).exists() else []
    return {Path(os.fsdecode(name)) for name in names}


def remove(paths: set[Path]) -> list[Path]:
    """Returns the paths that are still there, such as a folder that holds an unlisted file."""
    for path in sorted(paths, reverse=True):
        with contextlib.suppress(OSError):
            if _entry(path) == path:  # or a folder above it has become a link, which may lead to the user's files
                (os.rmdir if path.is_dir() and not path.is_symlink() else os.remove)(path)
    return sorted(filter(os.path.lexists, paths))


def install() -> None:
    builtins.open = io.open = guarded = functools.wraps(stock := io.open)(lambda *a, **k: _open(stock, *a, **k))
    if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10 keeps its own reference there
        accessor.open = staticmethod(guarded)
    sys.addaudithook(_audit)


def _open(stock: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    return stock(_destination(file) if "w" in mode or "a" in mode else file, mode, *args, **kwargs)


def native_write(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for ``torch.save`` and ``serialize_file``, whose compiled code raises no audit event."""
    kwargs |= {name: _destination(kwargs[name]) for name in ("f", "filename") if name in kwargs}
    return stock(*args[:1], *map(_destination, args[1:2]), *args[2:], **kwargs)


def _destination(file: Any) -> Any:
    """A scratch file takes the place of a user's file. ``os.devnull`` can't be synced, and could be replaced."""
    if isinstance(file, (str, bytes, os.PathLike)):
        if os.path.isfile(file) and _is_users(path := _target(file)):
            file = os.path.join(tempfile.gettempdir(), _SCRATCH_PREFIX + path.name)
        _list_if_new(_target(file))
    return file


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in ("open", "os.truncate") and not isinstance(args[0], int):
        if event == "os.truncate" or args[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC):
            if os.path.isfile(args[0]) and not (event == "open" and args[2] & os.O_EXCL):
                _stop_if_users(_target(args[0]), "write to")
            _list_if_new(_target(args[0]))
    elif event in ("os.remove", "os.rmdir", "shutil.rmtree"):
        _stop_if_users(_entry(*args), "remove")
    elif event in ("os.mkdir", "os.symlink"):
        _list_if_new(_entry(args[0 if event == "os.mkdir" else 1], args[2]))
    elif event in ("os.rename", "os.link"):
        source, target = _entry(args[0], args[2]), _entry(args[1], args[3])
        _stop_if_users(source, "rename" if event == "os.rename" else "make a hard link to")
        _stop_if_users(target, "replace")
        for path in {source} | created_here | listed(_FOLDER):
            if path.is_relative_to(source):  # a folder takes its files along
                _list_if_new(target / path.relative_to(source))


def _target(file: Any) -> Path:
    return Path(os.path.realpath(os.fsdecode(file)))


def _entry(file: Any, dir_fd: int | None = None) -> Path:
    """The absolute path of a link itself, where ``_target`` gives that of the file behind it."""
    path = Path("" if dir_fd in (None, -1) else f"/proc/self/fd/{dir_fd}", os.fsdecode(file))
    return _target(path.parent) / path.name


def _is_guarded(path: Path) -> bool:
    return not (path.is_relative_to(_FOLDER) or _LEFT_ALONE.search(str(path)))


def _is_users(path: Path) -> bool:
    """Nothing in a folder that the run has created is the user's, even if a compiler or a shell wrote it."""
    is_there = _is_guarded(path) and os.path.lexists(path)
    return is_there and (created_here | listed(_FOLDER)).isdisjoint([path, *path.parents])


def _list_if_new(path: Path) -> None:
    if _is_guarded(path) and not os.path.lexists(path):
        created_here.add(path)
        if list_file(_FOLDER).exists():
            with list_file(_FOLDER).open("ab") as file:
                file.write(os.fsencode(path) + b"\0")


def _stop_if_users(path: Path, action: str) -> None:
    if _is_users(path):
        reason = f"was stopped before it could {action} {path}. Pass fewer --steps, or give it a new output folder."
        with contextlib.suppress(OSError):
            os.write(2, os.fsencode(f"ds_overlay compare: the command {reason}\n"))
            (_FOLDER / "stopped").write_bytes(os.fsencode(reason))
        os._exit(1)  # the script could catch an exception and carry on
