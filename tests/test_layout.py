"""Each package imports only from those before it in the table of docs/contributing.md."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ROWS = re.findall(r"^\| (`[a-z]+`[^|]*) \|", (ROOT / "docs/contributing.md").read_text(encoding="utf-8"), re.M)
LEVELS = {name: level for level, row in enumerate(ROWS) for name in re.findall(r"`([a-z]+)`", row)}


@pytest.mark.parametrize("directory", sorted(ROOT.glob("sb3_delayed/*/__init__.py")), ids=lambda path: path.parent.name)
def test_imports_follow_the_order(directory):
    nodes = [node for path in directory.parent.glob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported = {module.split(".")[1] for module in modules if module.startswith("sb3_delayed.")} & LEVELS.keys()
    assert not {name for name in imported if LEVELS[name] > LEVELS[directory.parent.name]}
