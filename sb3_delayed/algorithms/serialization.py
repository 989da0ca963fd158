"""Saving and loading of models: atomic writes, a format stamp, and detection of corrupt or incompatible files."""

import base64
import json
import re
import sys
import zipfile
import zlib
from typing import Any, Self

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv

from sb3_delayed.algorithms import migration
from sb3_delayed.files import (
    FORMAT_KEY,
    FORMAT_VERSION,
    File,
    check_version,
    make_corruption_error,
    open_for_loading,
    open_for_saving,
)
from sb3_delayed.validation import is_import_path

# What zipfile raises on a damaged archive, depending on the byte.
ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, KeyError, EOFError, OSError, RuntimeError, ValueError)


def _verify_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    """Raise unless a member has its checksum and its listed size, which ``testzip`` ignores and ``torch.load`` uses."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile(f"{member.filename} has the compression method {member.compress_type}")
    size = 0
    with archive.open(member) as stream:
        while chunk := stream.read(2**20):
            size += len(chunk)
    if size != member.file_size or (member.compress_type == zipfile.ZIP_STORED and size != member.compress_size):
        raise zipfile.BadZipFile(f"the size of {member.filename} does not match")


def read_archive(path: File) -> tuple[dict[str, Any], str]:
    """
    Verify the checksums of a saved model, which ``torch.load`` skips, and read it without unpickling.

    :return: its attributes as JSON, and the version of Python that saved it, such as ``"3.15"``
    """
    with open_for_loading(path, "zip") as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                for member in archive.infolist():
                    _verify_member(archive, member)
                # SB3 writes this member last, so an archive that lists it lists all the others.
                (python,) = re.findall(r"Python: (\d+\.\d+)", archive.read("system_info.txt").decode())
                return json.loads(archive.read("data")), python
        except ARCHIVE_ERRORS as error:
            raise make_corruption_error(path, f"{error}; expected the zip file that model.save() wrote") from error


def _decode_pickles(attributes: dict[str, Any]) -> dict[str, bytes]:
    items = {key: item for key, item in attributes.items() if isinstance(item, dict) and ":serialized:" in item}
    return {key: base64.b64decode(item[":serialized:"]) for key, item in items.items()}


def _replace_incompatible_bytecode(pickles: dict[str, bytes], python: str, given: dict[str, Any]) -> dict[str, Any]:
    """
    Return what to load in place of the attributes that hold another Python's bytecode, which would crash this one.

    :param given: the values that the user has passed
    """
    if python == f"{sys.version_info.major}.{sys.version_info.minor}":
        return {}
    keys = sorted(key for key, data in pickles.items() if b"CodeType" in data)
    given = {"lr_schedule": None} | given  # it is rebuilt from learning_rate
    if missing := [f"{key}=..." for key in keys if key not in given]:
        raise ValueError(
            f"This model holds user-defined functions or classes as the bytecode of Python {python}, which no other "
            f"version can run. Pass the same ones again: load(path, {', '.join(missing)})."
        )
    return {key: given[key] for key in keys}


def _check_compatibility(path: File, attributes: dict[str, Any], name: str, options: dict[str, Any]) -> None:
    """Raise a ``ValueError`` unless the algorithm ``name`` can load the file with ``options``."""
    stamp = attributes.get(FORMAT_KEY)
    if stamp is None:
        raise ValueError(
            f"{path} was not saved by {name}: load it with the class that saved it. To start from its weights, "
            f"build a new {name} and call model.set_parameters(path, exact_match=False)."
        )
    check_version(stamp["version"], "model")
    if stamp["algorithm"] != name:
        raise ValueError(f"{path} was saved by {stamp['algorithm']}, not {name}: use {stamp['algorithm']}.load().")
    for key in ("history", "objective"):  # RL Zoo passes its settings again when it resumes
        given, trained = options.get(key), attributes.get(key)
        # A class can move, so the weights decide whether an import path fits.
        if given != trained and all(isinstance(value, str) and not is_import_path(value) for value in (given, trained)):
            raise ValueError(
                f"{path} was trained with {key}={trained!r}, not {given!r}: pass {key}={trained!r}, "
                f'or in RL Zoo --hyperparams {key}:"{trained!r}".'
            )


class VersionedAlgorithm(BaseAlgorithm):
    """Stamps saved models with the format version and the algorithm's name, and loads only those that match."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if issubclass(cls, OnPolicyAlgorithm) and issubclass(cls, OffPolicyAlgorithm):
            raise TypeError(
                f"{cls.__name__} has both on-policy and off-policy bases. Use OnPolicyRedistributionMixin with "
                "algorithms such as PPO, and OffPolicyRedistributionMixin with those that have a replay buffer."
            )

    @classmethod
    def _get_algorithm_name(cls) -> str:
        """Return the name of the nearest class of this package, so that users' subclasses share its files."""
        return next(base.__name__ for base in cls.__mro__ if base.__module__.startswith("sb3_delayed."))

    def save(self, path: File, *args: Any, **kwargs: Any) -> None:
        """Save the model as SB3 does. If the write fails or is interrupted, any previous file stays whole."""
        setattr(self, FORMAT_KEY, {"version": FORMAT_VERSION, "algorithm": self._get_algorithm_name()})
        with open_for_saving(path, "zip") as stream:
            super().save(stream, *args, **kwargs)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load weights as SB3 does, from a file of any released format."""
        parameters = load_path_or_dict
        if not isinstance(parameters, dict):
            read_archive(load_path_or_dict)
            parameters = load_from_zip_file(load_path_or_dict, device=device, load_data=False)[1]
        super().set_parameters(migration.migrate_parameters(self, parameters), exact_match, device)

    @classmethod
    def load(
        cls,
        path: File,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Self:
        """Load a model as SB3 does, from a file of any released format."""
        (attributes, python), name = read_archive(path), cls._get_algorithm_name()
        _check_compatibility(path, attributes, name, kwargs)
        pickles, replacements = _decode_pickles(attributes), custom_objects or {}
        replacements = replacements | _replace_incompatible_bytecode(pickles, python, replacements | kwargs)
        if attributes[FORMAT_KEY]["version"] == 1:
            replacements |= migration.unpickle_attributes({key: pickles[key] for key in pickles.keys() - replacements})
        try:
            return super().load(path, env, device, replacements, *args, **kwargs)
        except RuntimeError as error:
            if "loading state_dict" not in str(error):
                raise
            raise ValueError(
                f"The weights in {path} do not fit the networks that {name}.load() built. Leave out any argument that "
                f"changes a network, such as history_kwargs, and keep your own classes as they were trained.\n{error}"
            ) from error
