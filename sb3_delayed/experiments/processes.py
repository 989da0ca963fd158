"""Execute each job in a separate process, which ends when the process that started it does."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from sb3_delayed.experiments.output_directory import OutputDirectory
from sb3_delayed.experiments.runs import Job

TRAINING_COMMAND = [sys.executable, "-m", "sb3_delayed.experiments.training"]
#: how long a training process may take to close its environments before it is killed
TERMINATION_TIMEOUT_SECONDS = 10
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class JobOutcome(NamedTuple):
    """
    How a job ended.

    :param job: the job
    :param error_message: why it failed, or None on success
    :param exit_status: that of its training process, or None if that is unknown or none was started
    """

    job: Job
    error_message: str | None = None
    exit_status: int | None = None


class ProcessPool(AbstractContextManager["ProcessPool"]):
    """Runs training processes from any thread. On exit from its context it terminates them and starts no more."""

    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lock, self._is_closed = threading.Lock(), False

    def run_process(self, arguments: dict[str, Any], log_path: Path) -> int:
        """
        Start a single-threaded training process, wait for it, and return its exit status.

        :param arguments: written to its standard input as one line of JSON
        :param log_path: the file that its output is appended to
        """
        with self._lock, log_path.open("ab") as log_file:
            if self._is_closed:
                return -signal.SIGTERM
            process = subprocess.Popen(
                TRAINING_COMMAND,
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                env=os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PYTHONIOENCODING": "utf-8"},
            )
            self._processes = [other for other in self._processes if other.returncode is None] + [process]
        assert process.stdin is not None
        with suppress(BrokenPipeError), process.stdin:  # the pipe stays open for exit_with_parent
            process.stdin.write(json.dumps(arguments).encode() + b"\n")
            process.stdin.flush()
            process.wait()
        return process.wait()

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._is_closed = True
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            try:
                process.wait(TERMINATION_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


def exit_with_parent() -> None:
    """
    Make a training process exit on ``STOP_SIGNALS``, or when the parent's death closes its standard input.

    Both raise ``SystemExit`` in the main thread, so that environments are closed and temporary files are deleted.
    """

    def raise_system_exit(signal_number: int, frame: object) -> None:
        for number in STOP_SIGNALS:  # Ctrl-C is followed by the parent's SIGTERM, which would interrupt the cleanup
            signal.signal(number, lambda *_: None)
        raise SystemExit(128 + signal_number)

    def wait_for_end_of_input() -> None:
        os.read(pipe_descriptor, 1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(TERMINATION_TIMEOUT_SECONDS)
        os._exit(128 + signal.SIGTERM)

    pipe_descriptor = os.dup(0)
    with open(os.devnull, "rb") as empty_input:  # a read by the environment would otherwise block forever
        os.dup2(empty_input.fileno(), 0)
    for number in STOP_SIGNALS:
        signal.signal(number, raise_system_exit)
    threading.Thread(target=wait_for_end_of_input, daemon=True).start()


@dataclass(frozen=True)
class JobExecutor:
    """
    Executes the jobs of one sweep. A file lock keeps concurrent commands from training the same job.

    :param output_directory: the sweep's output directory
    :param module_directory: a directory to add to each process's ``sys.path``
    :param checkpoint_seconds: training time between checkpoints
    """

    output_directory: OutputDirectory
    module_directory: Path
    checkpoint_seconds: float

    def execute_job(self, job: Job, pool: ProcessPool, blocking: bool = True) -> JobOutcome:
        """
        Train a job unless it has finished. On success, keep its log and delete its work directory.

        :param job: the job to train
        :param pool: the owner of the training process
        :param blocking: whether to wait while another command trains the job, or else to raise ``filelock.Timeout``
        """
        work_directory = self.output_directory.get_work_directory(job.name)
        lock_path, log_path = work_directory.with_suffix(".lock"), work_directory / "log.txt"
        with FileLock(lock_path, blocking=blocking):
            if not self.output_directory.has_results(job):
                work_directory.mkdir(exist_ok=True)
                log_path.touch()
                log_offset = log_path.stat().st_size
                exit_status = pool.run_process(self._make_arguments(job), log_path)
                if not self.output_directory.has_results(job):
                    output = log_path.read_bytes()[log_offset:].decode(errors="replace")
                    last_line = output.strip().rpartition("\n")[2]
                    message = f"{last_line} (exit status {exit_status}; see {log_path})".lstrip()
                    return JobOutcome(job, message, exit_status)
            if log_path.exists():
                final_log_path = self.output_directory.get_log_path(job.name)
                final_log_path.parent.mkdir(exist_ok=True)
                shutil.move(log_path, final_log_path)
            shutil.rmtree(work_directory, ignore_errors=True)
        with suppress(OSError):  # whoever locks the file from now on finds the results and trains nothing
            lock_path.unlink()
        return JobOutcome(job)

    def _make_arguments(self, job: Job) -> dict[str, Any]:
        return {
            "runs": [asdict(run) for run in job.runs],
            "output_path": str(self.output_directory.path),
            "module_directory": str(self.module_directory),
            "checkpoint_seconds": self.checkpoint_seconds,
        }
