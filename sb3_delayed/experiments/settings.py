"""Resolve algorithm names, read their settings from RL Zoo hyperparameter files, and validate those."""

import re
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Any, Union, get_args, get_origin

import rl_zoo3
from sb3_contrib import MaskablePPO
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_delayed.algorithms.hc import HCMaskablePPO
from sb3_delayed.experiments.schema import Options, validate_value
from sb3_delayed.experiments.yaml_loader import prefix_errors, read_yaml, unquote_scalar
from sb3_delayed.registry import ALGORITHMS, get_hyperparams_path
from sb3_delayed.signatures import iterate_constructor_parameters
from sb3_delayed.validation import check_choice, import_object, is_import_path

#: RL Zoo cannot evaluate these, so only sweeps know their names
MASKABLE_ALGORITHMS: dict[str, type[BaseAlgorithm]] = {"maskableppo": MaskablePPO, "hcmaskableppo": HCMaskablePPO}
ALGORITHMS_BY_NAME = rl_zoo3.ALGOS | ALGORITHMS | MASKABLE_ALGORITHMS
#: the types of the settings that RL Zoo consumes and does not pass to the algorithm
ZOO_TYPES: dict[str, Any] = {
    **dict.fromkeys(("env_kwargs", "env_wrapper", "vec_env_wrapper", "monitor_kwargs", "callback", "noise_type"), Any),
    **{"normalize": Any, "n_envs": int, "frame_stack": int | None, "noise_std": float | list[float]},
}
#: the settings for which RL Zoo accepts a linear schedule, as in ``lin_3e-4``
SCHEDULE_KEYS = {"learning_rate", "clip_range", "clip_range_vf", "delta_std"}
#: validation builds this many environments, or stacked frames, before it can report anything
MAX_COUNTS = {"n_envs": 10_000, "frame_stack": 10_000}


def get_algorithm_class(algo: Any) -> type[BaseAlgorithm]:
    """
    Return the algorithm class that ``algo`` refers to.

    :param algo: an RL Zoo name or an import path
    """
    if not is_import_path(algo):
        return ALGORITHMS_BY_NAME[check_choice("algorithm", algo, ALGORITHMS_BY_NAME)]
    cls = import_object(algo)
    if not (isinstance(cls, type) and issubclass(cls, BaseAlgorithm)):
        raise ValueError(f"{algo!r} must be a subclass of Stable-Baselines3's BaseAlgorithm.")
    return cls


@cache
def _get_option_types(cls: type[BaseAlgorithm]) -> dict[str, Any]:
    types = dict(ZOO_TYPES)
    for parameters in iterate_constructor_parameters(cls):
        for parameter in parameters:
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                is_implicitly_optional = parameter.default is None and NoneType not in get_args(parameter.annotation)
                types.setdefault(parameter.name, Any if is_implicitly_optional else parameter.annotation)
    return {name: types[name] for name in types.keys() - {"env", "seed", "_init_setup_model"}}


def get_option_names(cls: type[BaseAlgorithm]) -> set[str]:
    """
    Return the valid setting names, including those that ``**kwargs`` forwards to a base class.

    :param cls: the algorithm class
    """
    return set(_get_option_types(cls))


def _validate_setting(key: str, value: Any, annotation: Any) -> Any:
    """Check a value whose annotation is numeric or boolean, and remove its quotes. Other values are not changed."""
    types = set(get_args(annotation) if get_origin(annotation) is Union else [annotation])
    if str in types or not types & {int, float, bool}:
        return value
    if key in SCHEDULE_KEYS and isinstance(value, str) and (match := re.fullmatch("[^_]*_([^_]+)", value)):
        validate_value(float, match[1], key)
        return value
    value = unquote_scalar(value)
    has_container_type = any(get_origin(member) in (list, tuple, dict) or member in (list, dict) for member in types)
    if (value is None and NoneType in types) or (isinstance(value, (list, dict)) and has_container_type):
        return value
    # The converted value is discarded, since 1 and 1.0 give a run different names.
    validate_value(next(member for member in (float, int, bool) if member in types), value, key)
    if key in MAX_COUNTS and not 1 <= value <= MAX_COUNTS[key]:
        raise ValueError(f"{key} must be between 1 and {MAX_COUNTS[key]:,}, got {value!r}.")
    return value


def validate_settings(cls: type[BaseAlgorithm], settings: dict[str, Any]) -> dict[str, Any]:
    """
    Return ``settings`` with quoted numbers and booleans parsed, or raise a ``ValueError`` that names the invalid key.

    :param cls: the algorithm class, whose constructor's annotations give the types
    :param settings: an entry of an RL Zoo hyperparameter file
    """
    types = _get_option_types(cls)
    return {
        key: _validate_setting(key, value, types[check_choice(f"{cls.__name__} option", key, types)])
        for key, value in settings.items()
    }


def get_default_hyperparams_path(cls: type[BaseAlgorithm]) -> Path | None:
    """
    Return the hyperparameter file of the first registered class in the MRO of ``cls``.

    :param cls: the algorithm class
    :return: this package's file if it exists, else RL Zoo's; None if neither has one
    """
    names = [name for base in cls.__mro__ for name, candidate in ALGORITHMS_BY_NAME.items() if candidate is base]
    if not names:
        return None
    paths = get_hyperparams_path(names[0]), Path(rl_zoo3.__file__).parent / "hyperparams" / f"{names[0]}.yml"
    return next(filter(Path.exists, paths), None)


def read_settings(path: Path | None, env: str, delayed: bool) -> dict[str, Any]:
    """
    Return a hyperparameter file's entry for an environment, without ``n_timesteps``.

    :param path: an RL Zoo hyperparameter file, or None for the algorithm's own defaults
    :param env: the environment's id
    :param delayed: whether the environment is already delayed; if not, the entry of its ``Delayed`` id takes precedence
    """
    env = env.rpartition(":")[2]
    with prefix_errors(str(path)):
        entries = validate_value(dict[str, Any], read_yaml(path)) if path else {}
        keys = [env, "default"] if delayed else [f"Delayed{env}", env, "default"]
        key = next((key for key in keys if key in entries), None)
        if path and key is None:
            raise ValueError(
                f"no entry for {env!r}: set the method's 'hyperparams' to a file with that key or 'default'."
            )
        settings = validate_value(Options, entries[key], key) if key else {}
    settings.pop("n_timesteps", None)
    return {"policy": "MlpPolicy"} | settings
