"""Records a release of DeepSpeed as supported, in deepspeed_overlay/compat/tested.py. See CONTRIBUTING.md."""

import argparse
import textwrap
from pathlib import Path

from packaging.version import Version

from deepspeed_overlay.compat import source_check, tested


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version")
    parser.add_argument("package", type=Path, help="that release's deepspeed folder, unchanged")
    args = parser.parse_args()
    if not (args.package / "runtime/engine.py").is_file():
        parser.error(f"{args.package} is not DeepSpeed's package folder")
    found = {fix: " ".join(source_check.digests(fix, args.package).values()) for fix in source_check.RELIED_ON}
    releases = {**tested.DIGESTS, args.version: found}
    lines = [f'"""{tested.__doc__}"""', "", "DIGESTS = {"]
    for version in sorted(releases, key=Version):
        lines.append(f'    "{version}": {{')
        for fix, digests in releases[version].items():
            lines += [
                f'        "{fix}": """',
                *(" " * 12 + row for row in textwrap.wrap(" ".join(digests.split()), 104)),
                '        """,',
            ]
        lines.append("    },")
    Path(tested.__file__).write_text("\n".join([*lines, "}", ""]))


if __name__ == "__main__":
    main()
