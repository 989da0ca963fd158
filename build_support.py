"""The build step for files from outside the package directory: hyperparameter files and the import hook."""

import shutil
from pathlib import Path

from setuptools.command.build_py import build_py

HOOK_MODULE = "_sb3_delayed_hook"


class BuildPy(build_py):
    """Add ``hyperparams/`` to the package, and the import hook to the top level of the wheel."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            # An editable wheel excludes build_lib; hyperparams/ is read from the checkout.
            target_directory = Path(self.get_finalized_command("install").install_lib)
        else:
            target_directory = Path(self.build_lib)
            shutil.copytree("hyperparams", target_directory / "sb3_delayed" / "hyperparams", dirs_exist_ok=True)
        # A top-level copy lets Python start without importing the package, even if an editable checkout is deleted.
        shutil.copyfile("sb3_delayed/zoo/hook.py", target_directory / f"{HOOK_MODULE}.py")
        # Python 3.14 reads only the .pth file. From 3.15 on, the .start file of the same name replaces it (PEP 829).
        (target_directory / "sb3_delayed.start").write_text(f"{HOOK_MODULE}:install\n")
        (target_directory / "sb3_delayed.pth").write_text(f"import {HOOK_MODULE}; {HOOK_MODULE}.install()\n")
