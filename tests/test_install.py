"""RL Zoo's commands work from any directory, for each installation mode."""

import ast
import os
import shutil
import site
import subprocess
import sys
import sysconfig
from configparser import ConfigParser
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from sb3_delayed import __version__

ROOT = Path(__file__).parent.parent
SOURCE_PATHS = "sb3_delayed hyperparams setup.cfg pyproject.toml build_support.py MANIFEST.in README.md LICENSE"


def run_command(*command, cwd):
    # PYTHONPATH could shadow the installed package.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("mode", ["wheel", "git", "editable"])
def test_zoo_trains_after_installation(mode, tmp_path):
    source, work_directory, python = tmp_path / "source", tmp_path / "elsewhere", tmp_path / "venv" / "bin" / "python"
    for directory in (source, work_directory):
        directory.mkdir()
    for name in SOURCE_PATHS.split():
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    # The new environment shares this one's dependencies, but not its startup files or its sb3_delayed.
    run_command(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv", cwd=work_directory)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "venv"}))
    (site_packages / "zz_dependencies.pth").write_text("\n".join(site.getsitepackages()))

    if mode == "wheel":  # built from the sdist
        run_command(sys.executable, "-m", "build", "--no-isolation", cwd=source)
        target = list(source.glob("dist/*.whl"))
    elif mode == "git":
        for command in ("init", "add .", "-c user.name=test -c user.email=test commit -m source"):
            run_command("git", *command.split(), cwd=source)
        target = [f"git+{source.as_uri()}"]
    else:
        target = ["--editable", source]
    run_command(
        python,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        *target,
        cwd=work_directory,
    )
    if mode != "editable":
        shutil.rmtree(source)

    output = run_command(
        python, "-m", "rl_zoo3.train", "--algo", "hcsac", "--env", "DelayedHopper-v5", "-n", 50, cwd=work_directory
    )
    package_root = source if mode == "editable" else site_packages / "sb3_delayed"
    assert f"Loading hyperparameters from: {package_root / 'hyperparams' / 'hcsac.yml'}" in output
    assert (work_directory / "logs/hcsac/DelayedHopper-v5_1/DelayedHopper-v5.zip").exists()
    assert "report" in run_command(python.with_name("sb3-delayed"), "--help", cwd=work_directory)

    # Python 3.15 calls the entry point in the .start file, and skips the import line in the .pth file of the same name.
    assert (site_packages / "sb3_delayed.start").read_text() == "_sb3_delayed_hook:install\n"
    assert (site_packages / "sb3_delayed.pth").exists()
    code = "import sys; print(sum(type(finder).__name__ == 'ZooFinder' for finder in sys.meta_path))"
    assert run_command(python, "-W", "error", "-c", code, cwd=work_directory).strip() == "1"

    (distribution,) = metadata.distributions(name="sb3_delayed", path=[str(site_packages)])
    assert distribution.version == __version__
    assert "sb3_delayed.start" in map(str, distribution.files)  # so that uninstalling removes it


def test_version_is_newer_than_the_first_release():
    assert Version(__version__) > Version("0.1.0")


def resolve_requirements(extra):
    """Return the names of all distributions that ``sb3_delayed[extra]`` installs, according to ``setup.cfg``."""
    config = ConfigParser()
    config.read(ROOT / "setup.cfg")
    visited, pending = set(), [("sb3-delayed", ""), ("sb3-delayed", extra)]
    while pending:
        name, extra = key = pending.pop()
        if key in visited:
            continue
        visited.add(key)
        if name == "sb3-delayed":
            text = config["options.extras_require"][extra] if extra else config["options"]["install_requires"]
            lines = text.strip().splitlines()
        else:
            lines = metadata.requires(name) or []
        for requirement in map(Requirement, lines):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                pending += [(canonicalize_name(requirement.name), option) for option in ("", *requirement.extras)]
    return {name for name, _ in visited}


@pytest.mark.parametrize("extra", ["zoo", "all"])
def test_extra_installs_what_the_zoo_console_command_imports(extra):
    zoo_directory = Path(metadata.distribution("rl_zoo3").locate_file("rl_zoo3"))
    paths = [
        zoo_directory / f"{name}.py" for name in ("cli", "train", "enjoy", "exp_manager", "utils", "load_from_hub")
    ]
    modules = set()
    for path in [*paths, *zoo_directory.glob("plots/*.py")]:
        for node in ast.parse(path.read_bytes()).body:  # optional imports are nested in try statements
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module.partition(".")[0])
    assert "seaborn" in modules
    installed, providers = resolve_requirements(extra), metadata.packages_distributions()
    third_party = modules - sys.stdlib_module_names
    assert {
        module for module in third_party if installed.isdisjoint(map(canonicalize_name, providers[module]))
    } == set()
