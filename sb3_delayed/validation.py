"""Argument validation. Each error names the argument, the constraint and the value."""

import difflib
import math
import pkgutil
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def check_integer(name: str, value: Any, minimum: int) -> int:
    """
    Return ``value`` as an int, or raise ``ValueError`` unless it is an integer >= ``minimum``.

    :param name: the name of the argument in error messages
    :param value: the value to check; booleans are rejected
    :param minimum: the inclusive lower bound
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer >= {minimum}, got {value!r}.")
    return int(value)


def check_non_negative(name: str, value: Any) -> float:
    """
    Return ``value`` as a float, or raise ``ValueError`` unless it is a finite number >= 0.

    :param name: the name of the argument in error messages
    :param value: the value to check; booleans are rejected
    """
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        hint = " In YAML, write 5e-2 as !!float 5e-2." if isinstance(value, str) else ""
        raise ValueError(f"{name} must be a finite number >= 0, got {value!r}.{hint}")
    return float(value)


def check_boolean(name: str, value: Any) -> bool:
    """
    Return ``value`` as a bool, or raise ``ValueError`` unless it equals True or False.

    :param name: the name of the argument in error messages
    :param value: the value to check
    """
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def check_choice(name: str, value: Any, choices: Collection[str], alternative: str = "") -> str:
    """
    Return ``value`` if it is in ``choices``, or raise a ``ValueError`` that suggests the closest match.

    :param name: the name of the argument in error messages
    :param value: the value to check
    :param choices: the valid strings
    :param alternative: a description of other values that the caller accepts, for the error message
    """
    if isinstance(value, str) and value in choices:
        return value
    choices_by_casefold = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(str(value).casefold(), choices_by_casefold, n=1, cutoff=0.5)
    hint = f" Did you mean {choices_by_casefold[matches[0]]!r}?" if matches else ""
    options = ", ".join(sorted(choices)) + (f", or {alternative}" if alternative else "")
    raise ValueError(f"unknown {name} {value!r}.{hint} Use one of: {options}.")


def check_reward(reward: float) -> float:
    """
    Return ``reward``, or raise ``ValueError`` if it is NaN or infinite.

    :param reward: a reward from ``env.step()``
    """
    if not math.isfinite(reward):
        raise ValueError(
            f"The environment returned the reward {reward}, but rewards must be finite. "
            "Return 0.0, not NaN, from steps that have no reward."
        )
    return reward


def is_import_path(name: Any) -> bool:
    """
    Return whether ``name`` is an import path, as opposed to a short name or an object.

    :param name: the value to test
    """
    return isinstance(name, str) and ("." in name or ":" in name)


def import_object(path: str) -> Any:
    """
    Import and return the object that ``path`` refers to, or raise ``ValueError``.

    :param path: ``module.name`` or ``module:name``
    """
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:  # importing runs the user's code
        raise ValueError(
            f"cannot import {path!r} ({error!r}): check the name and install the module. A sweep can also import "
            "modules from the directory of its spec."
        ) from error
