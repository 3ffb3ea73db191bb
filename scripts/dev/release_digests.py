"""Records what the fixes stand on in a release of DeepSpeed, and prints what has changed. See CONTRIBUTING.md."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path

import deepspeed  # noqa: F401 (its hook would find the repairs half imported)
from packaging.version import Version

from deepspeed_overlay.compat import source_check
from deepspeed_overlay.compat.footing import FOOTING, Member
from deepspeed_overlay.compat.repairs import REPAIRS

FOOTINGS = FOOTING | {name: repair.members for name, repair in REPAIRS.items()}
MEMBERS = sorted({member for members in FOOTINGS.values() for member in members})
FILES = frozenset(member.file for member in MEMBERS)


def record(packages: Mapping[str, Path]) -> None:
    """``packages`` has the unchanged ``deepspeed`` folder of each release that is new, or is to be read again."""
    releases = sorted({*source_check.RELEASES, *packages}, key=Version)
    digests = {member: dict(source_check.tested_digests(member)) for member in MEMBERS}
    for release, package in packages.items():
        for member in MEMBERS:
            digests[member][release] = source_check.digest(member, package)
    if unread := [member for member in MEMBERS if len(digests[member]) < len(releases)]:
        raise ValueError(f"{unread[0]} is new to the footing, so every release must be read again")
    files = dict(source_check.FILES_DIGESTS)
    files.update((release, source_check.files_digest(package, FILES)) for release, package in packages.items())
    by_release = _object({release: files[release] for release in releases})
    by_member = _object({member.key: _changes(digests[member], releases) for member in MEMBERS})
    source_check.TESTED_FILE.write_text(f'{{"releases": {by_release}, "digests": {by_member}}}\n')


def _object(entries: Mapping[str, object]) -> str:
    """JSON with an entry to a line, so that a diff shows what a release has changed."""
    return "{\n" + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()) + "\n}"


def _changes(digests: Mapping[str, str], releases: list[str]) -> dict[str, str]:
    before = [None, *(digests[release] for release in releases)]
    pairs = zip(releases, before, strict=False)
    return {release: digests[release] for release, last in pairs if digests[release] != last}


def changes_in(package: Path, release: str) -> dict[str, list[Member]]:
    """By fix and repair, since the closest of the releases recorded so far."""
    return {fix: source_check.closest_release(own, package, release).changed for fix, own in FOOTINGS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version")
    parser.add_argument("package", type=Path, help="that release's deepspeed folder, unchanged")
    args = parser.parse_args()
    if not (args.package / "runtime/engine.py").is_file():
        parser.error(f"{args.package} is not DeepSpeed's package folder")
    for fix, changed in changes_in(args.package, args.version).items():
        print(f"{fix}: {', '.join(map(str, changed)) or 'nothing has changed'}")
    try:
        record({args.version: args.package})
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
