"""Checks that the series applies, is current, and keeps DeepSpeed's rules and ours."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .generate import TESTS, carried_tests, fix_files
from .tree import BASE_TAG, VERSION, SeriesError, changed_files, git, make_pristine, series

# Each rule is a pattern that no added line may match, in the files whose paths match another.
_DEEPSPEED_RULES = {
    "torch.distributed belongs in deepspeed/comm": (r"torch\.distributed(?!\.nn)", r"(?!deepspeed/comm/|docs/)"),
    "torch.cuda needs #ignore-cuda": (r"^(?!.*#ignore-cuda).*torch\.cuda", r""),
    "use get_accelerator() in place of .cuda()": (r"\.cuda\(\)", r""),
    "use get_accelerator() in place of .is_cuda": (r"\.is_cuda", r".*\.py$"),
}
_OUR_RULES = {
    "the patched tree leaves the hook for uncaught errors alone": (r"\bexcepthook\b", r"deepspeed/"),
    "the patched tree walks no stack": (
        r"\b(_getframe|currentframe|f_back|inspect\.stack|getouterframes|(extract|walk|format|print)_stack)\b",
        r"deepspeed/",
    ),
    "the patched tree doesn't know the overlay": (r"deepspeed_overlay", r""),
}
_MOST_LINES = 1300  # of source in one patch, which is about what a maintainer will review at once
_FENCE = r"\.(wait|wait_event|wait_stream|synchronize|record_stream)\("
_HEADER = ("# SPDX-License-Identifier: Apache-2.0", "# DeepSpeed Team")


def broken_rules(path: str, lines: list[str], is_new: bool) -> Iterator[str]:
    """``lines`` are those that the series adds to a file."""
    rules = _DEEPSPEED_RULES | _OUR_RULES
    if not is_new:
        rules["a fence belongs in a fix, where the mutation check finds it"] = (_FENCE, r"")
    elif path.endswith(".py"):
        yield from (f"{path}: the licence header lacks {line!r}" for line in _HEADER if line not in lines)
    for rule, (pattern, paths) in rules.items():
        if re.match(paths, path):
            yield from (f"{path}: {rule}: {line.strip()}" for line in lines if re.search(pattern, line))


def check() -> None:
    generated = fix_files() | carried_tests()
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        make_pristine(tree)
        git(tree, "apply", "--index", *series())
        added = {path: (tree / path).read_text() for path in changed_files(tree, BASE_TAG, "A")}
        problems = list(_stale_files(added, generated))
        for path in changed_files(tree, BASE_TAG):
            diff = git(tree, "diff", "--cached", "--output-indicator-new=>", BASE_TAG, "--", path)
            problems += broken_rules(path, re.findall(r"^>(.*)", diff, re.MULTILINE), path in added)
    for patch in series():
        if "deepspeed_overlay" in patch.read_text().partition("\n---\n")[0]:
            problems.append(f"the message of {patch.name} refers to the overlay")
        if f"+++ b/{TESTS}/" not in patch.read_text():
            problems.append(f"{patch.name} carries no test")
        if (size := _source_lines_added(patch)) > _MOST_LINES:
            problems.append(f"{patch.name} adds {size} lines of source; split it by capability")
    if problems:
        raise SeriesError("\n".join(problems))
    print(f"{len(series())} patches apply to DeepSpeed {VERSION}, and their {len(generated)} copied files are current")
    print("They pass DeepSpeed's hooks for torch.distributed, torch.cuda and licence headers")


def _source_lines_added(patch: Path) -> int:
    counts = (line.split("\t") for line in git(Path(patch.anchor), "apply", "--numstat", patch).splitlines())
    return sum(int(added) for added, _, path in counts if path.startswith("deepspeed/"))


def _stale_files(added: dict[str, str], generated: dict[str, str]) -> Iterator[str]:
    cure = "run `python -m scripts.dev.patches sync`"
    for path in sorted(added.keys() | generated.keys()):
        if path not in added:
            yield f"no patch adds {path}; import it from a seam, or add the test to a patch, and {cure}"
        elif path not in generated and not path.startswith("docs/"):
            yield f"{path} has no source in this repository; {cure}"
        elif path in generated and added[path] != generated[path]:
            yield f"{path} is stale; {cure}"
