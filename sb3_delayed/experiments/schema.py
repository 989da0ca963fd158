"""The pydantic models of a sweep spec, and the conversion of their errors to messages that name the key."""

import math
import re
import reprlib
from collections import Counter
from collections.abc import Hashable, Iterable
from functools import cache, partial
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from sb3_delayed.experiments.yaml_loader import unquote_scalar
from sb3_delayed.intervals import AGGREGATES, IntervalLengths
from sb3_delayed.validation import check_choice, is_import_path

MAX_RUNS = 100_000
MAX_INTEGER = 10**12
MAX_SEED = 2**32 - 1  # NumPy's limit
EXAMPLE_VALUES = {"tasks": "[Pendulum-v1]", "methods": "[sac, hcsac]", "steps": "1e5", "interval": "20"}
SLURM_TIME_PATTERNS = (
    r"(?P<minutes>\d+)(:(?P<seconds>\d+))?",
    r"(?P<hours>\d+):(?P<minutes>\d+):(?P<seconds>\d+)",
    r"(?P<days>\d+)-(?P<hours>\d+)(:(?P<minutes>\d+)(:(?P<seconds>\d+))?)?",
)
SECONDS_PER_UNIT = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}


def _describe_error(error: ErrorDetails, key: str) -> str:
    path = [str(part) for part in (key, *error["loc"]) if part != ""]
    if error["type"] == "missing":
        name = path.pop()
        message = f"{name!r} is missing: add '{name}: {EXAMPLE_VALUES[name]}', or another value."
    elif error["type"] == "value_error":
        message = str(error["ctx"]["error"])
    elif error["type"] in ("dict_type", "model_type"):
        message = (
            f"expected a mapping, got {reprlib.repr(error['input'])}. "
            "Write 'key: value' pairs, with a space after each colon."
        )
    else:
        message = f"{error['msg']}, got {reprlib.repr(error['input'])}."
    return f"{'.'.join(path)}: {message}" if path else message


_get_adapter = cache(TypeAdapter)


def validate_value(annotation: Any, value: Any, key: str = "") -> Any:
    """
    Return ``value`` converted to ``annotation``, or raise a ``ValueError`` with one line for each invalid key.

    :param annotation: a type or a pydantic model
    :param value: the parsed YAML
    :param key: the key of ``value``, for error messages
    """
    try:
        return _get_adapter(annotation).validate_python(value)
    except ValidationError as error:
        raise ValueError("\n".join(_describe_error(details, key) for details in error.errors()[:10])) from error


def _parse_integer(value: Any) -> Any:
    value = unquote_scalar(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _parse_list(value: Any) -> list[Any]:
    if value in (None, [], {}):
        raise ValueError(f"expected at least one item, got {value!r}.")
    return value if isinstance(value, list) else [value]


def _check_distinct(values: Iterable[Hashable]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"{value!r} is listed {count} times: remove the duplicates.")


def _parse_labeled_entries(key: str, value: Any) -> dict[str, Any]:
    """Map labels to entries, given names or ``label: entry`` pairs. ``entry[key]`` defaults to the label."""
    pairs: list[tuple[str, Any]] = []
    for item in _parse_list(value):
        if isinstance(item, dict) and key in item:
            raise ValueError(f"{reprlib.repr(item)} has no label: write it as 'My label: {{{key}: ...}}'.")
        pairs += item.items() if isinstance(item, dict) else [(str(item), None)]
    _check_distinct(label for label, _ in pairs)
    entries = {
        label: {key: entry} if isinstance(entry, str) else {} if entry is None else entry for label, entry in pairs
    }
    return {label: {key: label} | entry if isinstance(entry, dict) else entry for label, entry in entries.items()}


def _parse_slurm_minutes(value: Any) -> int:
    """Convert any of sbatch's time formats to minutes, rounded up. submitit's signal handler requires a number."""
    if str(value).upper() in ("UNLIMITED", "INFINITE"):
        return 0  # sbatch's value for no limit
    for pattern in SLURM_TIME_PATTERNS:
        if match := re.fullmatch(pattern, str(_parse_integer(value))):
            seconds = sum(int(count) * SECONDS_PER_UNIT[unit] for unit, count in match.groupdict("0").items())
            return math.ceil(seconds / 60)
    raise ValueError(f"time must be whole minutes, or have a form such as 10:00:00 or 2-12, got {value!r}.")


PositiveInteger = Annotated[int, Field(strict=True, ge=1, le=MAX_INTEGER), BeforeValidator(_parse_integer)]
NonNegativeInteger = Annotated[int, Field(strict=True, ge=0, le=MAX_INTEGER), BeforeValidator(_parse_integer)]
Seed = Annotated[int, Field(strict=True, ge=0, le=MAX_SEED), BeforeValidator(_parse_integer)]
NonNegativeNumber = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False), BeforeValidator(unquote_scalar)]
Options = dict[str, JsonValue]


class _Section(BaseModel):
    """A mapping of the spec. The error for an unknown key suggests the closest valid one."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def check_keys(cls, value: Any) -> Any:
        if isinstance(value, dict) and cls.model_config.get("extra") != "allow":
            for key in value:
                check_choice("key", key, cls.model_fields)
        return value


class Task(_Section):
    """An entry of ``tasks``. ``offset`` is None if the spec leaves it to the default for the environment."""

    env: str
    env_kwargs: Options = {}
    delayed: bool = False
    offset: NonNegativeNumber | None = None
    settings: Options = {}


class Method(_Section):
    """An entry of ``methods``. Its other keys, in ``model_extra``, are the algorithm's settings."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: Options

    algo: str
    dense: bool = False
    hyperparams: Annotated[str, Field(min_length=1)] = ""


class Delay(_Section):
    """An entry of ``delays``. The fields are ``DelayedReward``'s keyword arguments."""

    interval: int | list[int] | None
    aggregate: str = "sum"
    overlap: NonNegativeInteger = 0

    @field_validator("interval", mode="before")
    @classmethod
    def parse_interval(cls, value: Any) -> int | list[int] | None:
        if value == "episode":
            return None
        if not isinstance(unquote_scalar(value), (int, float, list)):
            raise ValueError(f"expected a length, a range such as [15, 20], or 'episode', got {reprlib.repr(value)}.")
        interval = validate_value(list[PositiveInteger] if isinstance(value, list) else PositiveInteger, value)
        IntervalLengths(interval)
        return interval

    @field_validator("aggregate")
    @classmethod
    def check_aggregate(cls, value: str) -> str:
        return value if is_import_path(value) else check_choice("aggregate", value, AGGREGATES)

    @property
    def label(self) -> str:
        """The delay's name in tables and plots."""
        parts = ["{} to {}".format(*self.interval) if isinstance(self.interval, list) else self.interval or "episode"]
        parts += [self.aggregate] if self.aggregate != "sum" else []
        parts += [f"overlap {self.overlap}"] if self.overlap else []
        return ", ".join(map(str, parts))


class Spec(_Section):
    """A whole spec. docs/sweeps.md describes the keys."""

    tasks: Annotated[dict[str, Task], BeforeValidator(partial(_parse_labeled_entries, "env"))]
    methods: Annotated[dict[str, Method], BeforeValidator(partial(_parse_labeled_entries, "algo"))]
    steps: PositiveInteger
    delays: list[Delay] = []
    seeds: list[Seed] = [0, 1, 2]
    settings: Options = {}
    reference: str | None = None
    eval_every: PositiveInteger | None = None
    eval_episodes: PositiveInteger = 5
    final_evals: PositiveInteger = 3
    checkpoint_seconds: NonNegativeNumber = 300
    slurm: Options = {}

    @field_validator("delays", mode="before")
    @classmethod
    def parse_delays(cls, value: Any) -> list[Any]:
        return [item if isinstance(item, dict) else {"interval": item} for item in _parse_list(value)]

    @field_validator("seeds", mode="before")
    @classmethod
    def parse_seeds(cls, value: Any) -> list[Any]:
        if isinstance(value, list):
            return _parse_list(value)
        if (seed_count := validate_value(PositiveInteger, value)) > MAX_RUNS:
            raise ValueError(
                f"a count of {seed_count:,} exceeds the limit of {MAX_RUNS:,} runs. For one seed, write [{seed_count}]."
            )
        return list(range(seed_count))

    @field_validator("delays", "seeds")
    @classmethod
    def check_distinct(cls, items: list[Any]) -> list[Any]:
        _check_distinct(item.label if isinstance(item, Delay) else item for item in items)
        return items

    @field_validator("slurm")
    @classmethod
    def parse_slurm_time(cls, options: Options) -> Options:
        return options | {"time": _parse_slurm_minutes(options["time"])} if "time" in options else options
