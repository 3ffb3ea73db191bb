"""Copies into each patch the tests that it carries, and the fixes that its seams and those tests import.

A stage's ``setup.py`` builds the parts that the series has added so far, so it grows from patch to patch like a seam.
Only the last patch that changes it is given the overlay's text.
"""

import ast
import importlib.util
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .tree import ROOT, SeriesError, changed_files, export, git, make_pristine, series

FIXES = "deepspeed/runtime/zero/fixes"
C10D = "deepspeed/comm/c10d.py"  # DeepSpeed allows torch.distributed only in this folder
TESTS = "tests/unit/runtime/zero"
SETUPS = (f"{FIXES}/zero12/setup.py", f"{FIXES}/zero3/setup.py")


def fix_files() -> dict[str, str]:
    """The text of each file of the fixes, by its path in the patched tree."""
    folder = ROOT / "deepspeed_overlay/fixes"
    files = {f"{FIXES}/{path.relative_to(folder)}": path.read_text() for path in folder.rglob("*.py")}
    files[C10D] = files.pop(f"{FIXES}/common/c10d.py")
    imports_c10d = re.compile(r"^( *from )\.(?:\.common\.)?c10d\b", re.MULTILINE)
    return {path: imports_c10d.sub(r"\1deepspeed.comm.c10d", text) for path, text in files.items()}


def carried_tests() -> dict[str, str]:
    """The tests that are meant for DeepSpeed's tree, which their licence header tells."""
    texts = {f"{TESTS}/{path.name}": path.read_text() for path in (ROOT / TESTS).glob("test_*.py")}
    return {
        path: text.replace("deepspeed_overlay.fixes", FIXES.replace("/", "."))
        for path, text in texts.items()
        if text.startswith("# SPDX")
    }


def imported_fixes(path: str, text: str, fixes: dict[str, str]) -> Iterator[str]:
    """The files of ``fixes`` that the imports in one file of the patched tree load."""
    package = ".".join(Path(path).parent.parts)
    nodes = list(ast.walk(ast.parse(text)))
    for_annotations = [
        node.body for node in nodes if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    ]
    for node in nodes:
        if not isinstance(node, ast.ImportFrom) or any(node in body for body in for_annotations):
            continue
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package).replace(".", "/")
        if module.startswith(FIXES) and not {f"{module}.py", f"{module}/__init__.py"} & fixes.keys():
            raise SeriesError(f"{path}:{node.lineno} imports {module}, which is not among the fixes")
        files = [f"{module}.py", *(f"{module}/{alias.name}.py" for alias in node.names)]
        files += [f"{folder}/__init__.py" for folder in (module, *Path(module).parents)]
        yield from (file for file in files if file in fixes)


def sync() -> None:
    fixes, tests = fix_files(), carried_tests()
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        make_pristine(tree)
        last_to_change = {path: patch for patch in series() for path in SETUPS if f"+++ b/{path}" in patch.read_text()}
        generated = [f"--exclude={FIXES}/*", f"--exclude={C10D}", "--include=*"]
        for patch in series():
            git(tree, "am", "--quiet", *(f"--include={path}" for path in SETUPS), *generated, patch)
            for path in changed_files(tree, "HEAD~"):
                if path in tests or last_to_change.get(path) == patch:
                    (tree / path).write_text((fixes | tests)[path])
                elif path.startswith(TESTS):
                    (tree / path).unlink()
                    continue
                if path.endswith(".py"):
                    _add_imports_of(tree, path, fixes)
            git(tree, "add", "--all")
            git(tree, "commit", "--quiet", "--amend", "--no-edit")
        export(tree)


def _add_imports_of(tree: Path, path: str, fixes: dict[str, str]) -> None:
    for needed in imported_fixes(path, (tree / path).read_text(), fixes):
        if not (tree / needed).exists():
            (tree / needed).parent.mkdir(parents=True, exist_ok=True)
            (tree / needed).write_text(fixes[needed])
            _add_imports_of(tree, needed, fixes)
