"""Identify the code that trains a run: package versions, a git commit, and digests of source files."""

import hashlib
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from sb3_delayed.version import __version__

PACKAGES = ("sb3_delayed", "stable_baselines3", "sb3_contrib", "rl_zoo3", "gymnasium", "mujoco", "torch", "numpy")
PACKAGE_DIRECTORY = Path(__file__).resolve().parent.parent


def compute_source_digest(path: Path) -> str:
    """
    Return a digest of Python source that is the same in a checkout and in a wheel, with any line endings.

    :param path: a module's file, or a package's directory
    """
    files = path.rglob("*.py") if path.is_dir() else [path]
    digest = hashlib.sha256()
    for name in sorted(file.relative_to(path.parent).as_posix() for file in files if file.is_file()):
        digest.update(name.encode() + b"\0" + (path.parent / name).read_bytes().replace(b"\r\n", b"\n") + b"\0")
    return digest.hexdigest()[:12]


def get_git_commit(package_directory: Path) -> str | None:
    """
    Return the commit of a package's checkout, with ``-dirty`` appended if the package has uncommitted changes.

    :param package_directory: the package's directory
    :return: None unless its parent is the root of a checkout, since an environment may lie inside another repository
    """
    if not (package_directory.parent / ".git").exists() or not shutil.which("git"):
        return None
    commit, changes = (
        subprocess.run(["git", "--no-optional-locks", *arguments], cwd=package_directory, capture_output=True)
        for arguments in (["rev-parse", "HEAD"], ["status", "--porcelain", "."])
    )
    if commit.returncode or changes.returncode:
        return None
    return commit.stdout.decode().strip() + ("-dirty" if changes.stdout else "")


def _get_source_paths(names: Iterable[str]) -> dict[str, Path]:
    """Map the name of each imported top-level module to its file, and of each package to its directory."""
    paths = {}
    for name in names:
        attributes = getattr(sys.modules.get(name), "__dict__", {})
        if location := next(iter(attributes.get("__path__", ())), None) or attributes.get("__file__"):
            paths[name] = Path(location)
    return paths


def describe_code(classes: Iterable[type], module_directory: Path) -> dict[str, Any]:
    """
    Return the ``versions``, ``commit`` and ``sources`` of a result file.

    ``sources`` has digests of this package, of the modules imported from ``module_directory``, and of the packages
    outside ``PACKAGES`` that define ``classes``.

    :param classes: the classes of the algorithm and the environment
    :param module_directory: the directory of the spec
    """
    defining_names = {cls.__module__.partition(".")[0] for cls in classes} - set(PACKAGES) | {"sb3_delayed"}
    imported_paths = _get_source_paths(name for name in list(sys.modules) if "." not in name)
    sources = {
        name: compute_source_digest(path)
        for name, path in sorted(imported_paths.items())
        if name in defining_names or path.parent == module_directory
    }
    names = (*PACKAGES, *sorted(defining_names))
    versions = {name: package.version for name in names for package in metadata.distributions(name=name)}
    versions["sb3_delayed"] = __version__  # the metadata of an editable install may be stale
    return {
        "versions": {"python": platform.python_version()} | versions,
        "commit": get_git_commit(PACKAGE_DIRECTORY),
        "sources": sources,
    }
