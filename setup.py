"""Adds the start-up hook, which pyproject.toml has no way to declare."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

HOOK = "import deepspeed_overlay.import_hook; deepspeed_overlay.import_hook.install()\n"


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel throws build_lib away, and packs install_lib.
        folder = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "deepspeed_overlay.pth").write_text(HOOK)


setup(cmdclass={"build_py": BuildWithHook})
