"""Launch jobs through submitit: on a Slurm cluster, or with its local executor."""

import signal
import subprocess
import sys
import time
from collections.abc import Generator
from itertools import batched
from pathlib import Path
from typing import Any

import submitit
from filelock import FileLock

from sb3_delayed.experiments.processes import JobExecutor, JobOutcome, ProcessPool
from sb3_delayed.experiments.runs import Job
from sb3_delayed.files import write_atomically

MAX_ARRAY_SIZE = 1000  # Slurm's default limit on the size of a job array
MAX_TIMEOUT_COUNT = 20  # how often a job is requeued at its time limit; pre-emptions are not counted
DEFAULT_TIME_MINUTES = 24 * 60
#: how long a worker waits for the signal that requeues it, after Slurm has signaled its training process
REQUEUE_TIMEOUT_SECONDS = 120

type Submissions = dict[submitit.Job[JobOutcome], Job]


class RequeueableWorker(submitit.helpers.Checkpointable):
    """
    The callable that submitit runs. The inherited ``checkpoint`` method makes submitit requeue it at the time limit.

    :param executor: executes the job, which resumes from its own checkpoint
    """

    def __init__(self, executor: JobExecutor) -> None:
        self.executor = executor

    def __call__(self, job: Job) -> JobOutcome:
        with ProcessPool() as pool:
            outcome = self.executor.execute_job(job, pool)
        if outcome.exit_status in (-signal.SIGTERM, 128 + signal.SIGTERM, -signal.SIGUSR2):
            # Slurm signals every process of a pre-empted job. A return would record a failure instead of requeuing.
            time.sleep(REQUEUE_TIMEOUT_SECONDS)
        return outcome


class SubmititLauncher:
    """
    Submits jobs as job arrays. It records their Slurm ids, so that a later command waits for those still queued.

    :param executor: executes one job
    :param n_jobs: the maximum number of parallel jobs
    :param slurm_options: options of submitit's ``SlurmExecutor``
    :param local: whether to use submitit's local executor, which starts a whole array at once, instead of Slurm
    """

    def __init__(self, executor: JobExecutor, n_jobs: int, slurm_options: dict[str, Any], local: bool) -> None:
        self.executor, self.n_jobs, self.slurm_options, self.local = executor, n_jobs, slurm_options, local
        self.log_directory = executor.output_directory.unfinished_directory / "submitit"
        if "%" in str(self.log_directory):
            raise ValueError(
                f"submitit reads the '%' in {str(executor.output_directory.path)!r} as a file name pattern: "
                "choose an --out directory without it."
            )

    def launch_jobs(self, jobs: list[Job]) -> Generator[JobOutcome]:
        """
        Yield each job's outcome in order of completion. An interruption, or closing the generator, cancels the rest.

        :param jobs: the jobs to execute
        """
        for batch in batched(jobs, self.n_jobs if self.local else MAX_ARRAY_SIZE, strict=False):
            submissions: Submissions = {}
            try:
                with FileLock(self.log_directory / "submission.lock"):
                    submissions |= {} if self.local else self._find_active_submissions(batch)
                    active_names = {job.name for job in submissions.values()}
                    self._submit_jobs([job for job in batch if job.name not in active_names], submissions)
                for submission in submitit.helpers.as_completed(list(submissions), poll_frequency=1):
                    yield self._get_outcome(submission, submissions.pop(submission))
            finally:
                self._cancel_submissions(submissions)

    def _get_id_path(self, job: Job) -> Path:
        return self.executor.output_directory.get_work_directory(job.name) / "slurm_job_id"

    def _find_active_submissions(self, jobs: tuple[Job, ...]) -> Submissions:
        """Return the submissions of earlier commands that Slurm lists as pending or running."""
        recorded: Submissions = {
            submitit.SlurmJob(self.log_directory, path.read_text(encoding="utf-8")): job
            for job in jobs
            if (path := self._get_id_path(job)).exists()
        }
        active = {
            submission: job
            for submission, job in recorded.items()
            if not submission.done() and submission.state != "UNKNOWN"
        }
        if active:
            print(f"Waiting for {len(active)} Slurm job(s) that an earlier command submitted.", flush=True)
        return active

    def _submit_jobs(self, jobs: list[Job], submissions: Submissions) -> None:
        """Submit ``jobs``, and add them to ``submissions`` before anything else can be interrupted."""
        if not jobs:
            return
        cluster_class = submitit.LocalExecutor if self.local else submitit.SlurmExecutor
        options = {"time": DEFAULT_TIME_MINUTES, "array_parallelism": self.n_jobs} | self.slurm_options
        try:
            cluster = cluster_class(self.log_directory, max_num_timeout=MAX_TIMEOUT_COUNT)
            cluster.update_parameters(**{"timeout_min": DEFAULT_TIME_MINUTES} if self.local else options)
            submissions |= (
                new := dict(zip(cluster.map_array(RequeueableWorker(self.executor), jobs), jobs, strict=True))
            )
        except (RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"cannot submit the runs: {error}\nCheck the spec's slurm={self.slurm_options}, or "
                "omit --launcher to train locally."
            ) from error
        if not self.local:
            for submission, job in new.items():
                with write_atomically(self._get_id_path(job)) as temporary_path:
                    temporary_path.write_text(submission.job_id, encoding="utf-8")

    def _get_outcome(self, submission: submitit.Job[JobOutcome], job: Job) -> JobOutcome:
        if self.executor.output_directory.has_results(job):
            return JobOutcome(job)
        description = f"job {submission.job_id} ended in the state {submission.state}"
        # For a job that Slurm has killed, exception() would wait 15 seconds for a file that is never written.
        if submission.state == "COMPLETED" or submission.paths.result_pickle.exists():
            if (error := submission.exception()) is None:
                return submission.result()
            reasons = [line for line in str(error).splitlines() if "Job not requeued" in line]
            description = f"job {submission.job_id} failed{''.join(f': {reason}' for reason in reasons[-1:])}"
        return JobOutcome(job, f"{description} (see {submission.paths.stderr})")

    def _cancel_submissions(self, submissions: Submissions) -> None:
        if not submissions:
            return
        if self.local:
            for submission in submissions:
                submission.cancel()
            for submission in submissions:
                submission.wait()
        elif subprocess.call(["scancel", *(submission.job_id for submission in submissions)]) == 0:
            for job in submissions.values():
                self._get_id_path(job).unlink(missing_ok=True)
            print(f"Canceled {len(submissions)} Slurm job(s).", file=sys.stderr)
        else:
            print(f"scancel failed, so {len(submissions)} Slurm job(s) may still be queued.", file=sys.stderr)
