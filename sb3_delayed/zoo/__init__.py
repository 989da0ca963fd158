"""Adds the algorithms to RL Zoo, which has no plugin mechanism. ``hook.py`` does so whenever RL Zoo is imported."""

from functools import wraps
from pathlib import Path
from typing import Any

from sb3_delayed.registry import ALGORITHMS, get_hyperparams_path


def register() -> None:
    """Register the algorithms, their settings and their search spaces. Required only if the import hook is inactive."""
    register_algorithms()
    register_settings()


def register_algorithms() -> None:
    """Make the names valid for ``--algo``."""
    from rl_zoo3.utils import ALGOS

    ALGOS.update(ALGORITHMS)


def register_settings() -> None:
    """Register the search spaces, and redirect RL Zoo's default YAML path for this package's algorithms."""
    import rl_zoo3
    from rl_zoo3.exp_manager import ExperimentManager

    from sb3_delayed.zoo.search_spaces import add_search_spaces

    add_search_spaces()
    original_method = ExperimentManager.read_hyperparameters
    if hasattr(original_method, "patched_by_sb3_delayed"):
        return
    zoo_directory = Path(rl_zoo3.__file__).parent

    @wraps(original_method)
    def read_hyperparameters(manager: Any) -> Any:
        config = Path(manager.config)
        default_paths = [
            directory / "hyperparams" / f"{manager.algo}.yml" for directory in (zoo_directory, zoo_directory.parent)
        ]
        if manager.algo in ALGORITHMS and config in default_paths and not config.exists():
            manager.config = str(get_hyperparams_path(manager.algo))
        return original_method(manager)

    read_hyperparameters.patched_by_sb3_delayed = True  # type: ignore[attr-defined]
    ExperimentManager.read_hyperparameters = read_hyperparameters  # type: ignore[method-assign, assignment]
