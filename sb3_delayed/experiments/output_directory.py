"""The output directory of a sweep: its plans, one result file per finished run, and the files of unfinished runs."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sb3_delayed.experiments.runs import Job
from sb3_delayed.files import FORMAT_KEY, FORMAT_VERSION, check_version, write_atomically


@dataclass(frozen=True)
class OutputDirectory:
    """
    Resolve, read and write the files of a sweep.

    :param path: the path of the directory
    """

    path: Path

    @property
    def plan_path(self) -> Path:
        """The plan of the spec that was run last."""
        return self.path / "sweep.json"

    @property
    def other_plans_directory(self) -> Path:
        """The directory of the plans of other specs."""
        return self.path / "other_specs"

    @property
    def unfinished_directory(self) -> Path:
        """The directory of checkpoints, locks and the logs of unfinished jobs, which git ignores."""
        return self.path / "unfinished"

    def get_work_directory(self, job_name: str) -> Path:
        """
        Return the directory of a job's checkpoint and log, which is deleted when the job finishes.

        :param job_name: the job's ``name``
        """
        return self.unfinished_directory / job_name

    def get_checkpoint_path(self, job_name: str) -> Path:
        """
        Return the path of a job's checkpoint.

        :param job_name: the job's ``name``
        """
        return self.get_work_directory(job_name) / "checkpoint"

    def get_log_path(self, job_name: str) -> Path:
        """
        Return the path that a job's log is moved to when the job finishes. Git ignores it.

        :param job_name: the job's ``name``
        """
        return self.path / "run_logs" / f"{job_name}.txt"

    def get_result_path(self, run_name: str) -> Path:
        """
        Return the path of a run's result file, which exists only if the run has finished.

        :param run_name: the run's ``name``
        """
        return self.path / "runs" / f"{run_name}.json"

    def has_results(self, job: Job) -> bool:
        """
        Return whether every run of a job has finished.

        :param job: the job
        """
        return all(self.get_result_path(run.name).exists() for run in job.runs)

    def write_text(self, path: Path, text: str, temporary_directory: Path | None = None) -> None:
        """
        Write a text file atomically.

        :param path: the destination
        :param text: the contents
        :param temporary_directory: where the temporary file is written; by default ``unfinished_directory``
        """
        with write_atomically(path, temporary_directory or self.unfinished_directory) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8", newline="\n")

    def write_json(self, path: Path, contents: dict[str, Any], temporary_directory: Path | None = None) -> None:
        """
        Write a JSON file atomically, with the format version.

        :param path: the destination
        :param contents: JSON-serializable values
        :param temporary_directory: as in ``write_text``
        """
        text = json.dumps({FORMAT_KEY: FORMAT_VERSION} | contents, indent=1)
        self.write_text(path, text + "\n", temporary_directory)

    def read_json(self, path: Path, required_keys: Collection[str] = ()) -> dict[str, Any]:
        """
        Read a file that ``write_json`` wrote, and check its format version.

        :param path: the file to read
        :param required_keys: the keys without which the file is corrupt
        """
        advice = "delete it and run the sweep again."
        try:
            contents = json.loads(path.read_bytes())
            version = int(contents[FORMAT_KEY])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is corrupt ({error!r}): {advice}") from error
        check_version(version, f"file, {path},")
        if missing_keys := [key for key in required_keys if key not in contents]:
            raise ValueError(f"{path} is corrupt (it lacks {missing_keys}): {advice}")
        return contents

    def write_ignore_rules(self) -> None:
        """Add the directories of checkpoints and logs to ``.gitignore``."""
        with (self.path / ".gitignore").open("a+b") as file:
            file.seek(0)
            text = file.read()
            if rules := [rule for rule in (b"/unfinished/", b"/run_logs/") if rule not in text.splitlines()]:
                file.write((b"\n" if text and not text.endswith(b"\n") else b"") + b"\n".join(rules) + b"\n")
