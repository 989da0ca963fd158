"""
Registers the algorithms with RL Zoo as soon as a process imports it.

Installing the package copies this file to the top of site-packages. A ``.start`` file (on Python 3.14, a ``.pth`` file)
calls ``install()`` at every interpreter startup, so this module imports only ``sys`` until RL Zoo is imported, and it
propagates no exception.
"""

import sys

# Module of RL Zoo -> the function of sb3_delayed.zoo to call once it has been imported.
POST_IMPORT_FUNCTIONS = {"rl_zoo3": "register_algorithms", "rl_zoo3.exp_manager": "register_settings"}

TYPE_CHECKING = False  # as in typing, which takes milliseconds to import
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def _register(function_name: str) -> None:
    try:
        from sb3_delayed import zoo

        getattr(zoo, function_name)()
    except Exception as error:
        # Not warnings.warn(), which raises under -W error.
        print(f"sb3_delayed could not add its algorithms to RL Zoo: {error!r}", file=sys.stderr)


class ZooFinder:
    """A meta path finder that delegates to the others, and adds a post-import call to RL Zoo's modules."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in POST_IMPORT_FUNCTIONS:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later_finders)), None)
        if spec is not None and spec.loader is not None:
            exec_module = spec.loader.exec_module

            def exec_and_register(module: ModuleType) -> None:
                exec_module(module)
                if module.__name__ == name:
                    _register(POST_IMPORT_FUNCTIONS[name])

            spec.loader.exec_module = exec_and_register  # type: ignore[method-assign]
        return spec


def install() -> None:
    """Add ``ZooFinder`` to ``sys.meta_path``. Idempotent: a virtual environment can read a ``.pth`` file twice."""
    if not any(isinstance(finder, ZooFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, ZooFinder())
