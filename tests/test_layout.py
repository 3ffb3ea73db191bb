"""A folder says what its files may touch."""

import ast
import graphlib
import importlib.util
import re
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "deepspeed_overlay"
FIXES = sorted(folder.name for folder in (PACKAGE / "fixes").iterdir() if (folder / "__init__.py").exists())
SHARED = ["common", "guards", "diagnostics"]  # each may import those before it


def files(folder):
    found = sorted((PACKAGE / folder).rglob("*.py"))
    assert found
    return found


def imports(path):
    """Full names, with the imported member at the end."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def own_imports(folder, outside):
    """What the files of `folder` import of the overlay, apart from what lies in the packages `outside`."""
    allowed = tuple(f"{PACKAGE.name}.{name}." for name in outside)
    names = ((path.name, name) for path in files(folder) for name in imports(path))
    return [(file, name) for file, name in names if name.startswith(PACKAGE.name) and not name.startswith(allowed)]


@pytest.mark.parametrize("fix", FIXES)
def test_a_folder_of_the_fixes_imports_only_itself_and_the_folders_below_it(fix):
    below = SHARED[: SHARED.index(fix)] if fix in SHARED else SHARED
    assert own_imports(f"fixes/{fix}", outside=[f"fixes.{folder}" for folder in (fix, *below)]) == []


def test_no_two_files_of_the_fixes_import_each_other_even_for_annotations():
    modules = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in files("fixes")}
    named = lambda path: {module for name in imports(path) for module in (name, name.rpartition(".")[0])}  # noqa: E731
    graph = {module: named(path) & modules.keys() for module, path in modules.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)


def test_the_plan_needs_neither_torch_nor_deepspeed():
    assert own_imports("fixes/zero3/plan", outside=["fixes.zero3.plan", "fixes.common.packing"]) == []
    libraries = {name.partition(".")[0] for path in files("fixes/zero3/plan") for name in imports(path)}
    assert libraries - sys.stdlib_module_names == {PACKAGE.name}


@pytest.mark.parametrize("folder", ["runtime", "compat", "observe"])
def test_nothing_that_trains_imports_a_command(folder):
    assert own_imports(folder, outside=["fixes", "seams", "compat", folder]) == []


def test_runtime_holds_mirrors_only():
    upstream = Path(importlib.util.find_spec("deepspeed").origin).parent
    assert [path for path in files("runtime") if not (upstream / path.relative_to(PACKAGE)).exists()] == []


@pytest.mark.parametrize(
    ("pattern", "only_in"),
    [
        (
            r"torch(\.[a-z]\w*)*\._[A-Za-z]|from torch\S* import _|\._(version|cdata|backward_cls)\b",
            ["torch_private.py"],
        ),
        (r"\._(global_)?(forward|backward|post_accumulate_grad)(_pre)?_hooks", ["torch_private.py"]),
        (r"torch\.distributed", ["c10d.py"]),
        (r"excepthook|_getframe|walk_stack|inspect\.(stack|currentframe)|deepspeed\.__version__", []),
    ],
    ids=["private_torch", "hook_tables", "torch_distributed", "nothing_global"],
)
def test_what_only_one_file_of_the_fixes_may_use(pattern, only_in):
    assert [path.name for path in files("fixes") if re.search(pattern, path.read_text())] == only_in


def test_every_class_says_what_it_represents():
    nodes = ((path.name, node) for path in files(".") for node in ast.walk(ast.parse(path.read_text())))
    classes = [(file, node) for file, node in nodes if isinstance(node, ast.ClassDef)]
    assert [(file, node.name) for file, node in classes if not ast.get_docstring(node)] == []
