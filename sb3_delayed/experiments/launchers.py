"""Launch jobs on this machine."""

from collections.abc import Generator

import filelock
import joblib

from sb3_delayed.experiments.processes import JobExecutor, JobOutcome, ProcessPool
from sb3_delayed.experiments.runs import Job


def launch_with_joblib(executor: JobExecutor, jobs: list[Job], n_jobs: int) -> Generator[JobOutcome]:
    """
    Start the jobs in order, and yield each outcome in order of completion. Closing the generator terminates them.

    The jobs that another command is training are deferred to the end, so that two commands share a sweep.

    :param executor: executes one job
    :param jobs: the jobs to execute
    :param n_jobs: the maximum number of parallel jobs
    """
    deferred_jobs: list[Job] = []

    def execute_or_defer(job: Job, blocking: bool) -> JobOutcome | None:
        try:
            return executor.execute_job(job, pool, blocking)
        except filelock.Timeout:
            deferred_jobs.append(job)
            return None

    with ProcessPool() as pool:
        for queue, blocking in ((jobs, False), (deferred_jobs, True)):
            parallel = joblib.Parallel(n_jobs, backend="threading", batch_size=1, return_as="generator_unordered")
            yield from filter(None, parallel(joblib.delayed(execute_or_defer)(job, blocking) for job in queue))
