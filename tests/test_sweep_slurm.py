"""``--launcher slurm``, with the real submitit and mock Slurm commands."""

import os
import signal
from types import SimpleNamespace

import pytest
import submitit
from submitit.core.submission import process_job
from submitit.slurm.slurm import SlurmInfoWatcher, SlurmJob

from sb3_delayed.experiments import processes, slurm
from sb3_delayed.experiments.cli import main

SPEC = "tasks: Pendulum-v1\nmethods: sac\ndelays: 20\nsteps: 10\nseeds: 2\nsettings: {buffer_size: 10}\n"
#: each command appends its arguments to calls.txt, and then runs its line
COMMANDS = {
    "srun": "",
    "scontrol": "",
    "sbatch": "cp state_after_sbatch.txt state.txt; echo Submitted batch job 7",
    "scancel": "test ! -e scancel_fails",
    # The file holds the state of both jobs, or a signal to send to the caller.
    "sacct": """state=$(cat state.txt)
        case $state in
            SIG*) kill -s "${state#SIG}" $PPID;;
            UNKNOWN) ;;
            *) printf 'JobID|State|NodeList\\n7_[0-1]|%s|node\\n' "$state";;
        esac""",
}


class MockCluster:
    """Puts the mock commands on ``PATH``, and runs a sweep against them."""

    def __init__(self, path, monkeypatch):
        self.path, self.monkeypatch, self.log_directory = path, monkeypatch, path / "out/unfinished/submitit"
        for name, script in COMMANDS.items():
            (path / name).write_text(f'#!/bin/sh\ncd "$(dirname "$0")"\necho {name} "$@" >> calls.txt\n{script}\n')
            (path / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{path}{os.pathsep}{os.environ['PATH']}")

    def run_sweep(self, state_after_sbatch, initial_state="UNKNOWN", extra_lines="", output_name="out"):
        (self.path / "spec.yml").write_text(SPEC + extra_lines)
        (self.path / "state.txt").write_text(initial_state)
        (self.path / "state_after_sbatch.txt").write_text(state_after_sbatch)
        self.monkeypatch.setattr(SlurmJob, "watcher", SlurmInfoWatcher(delay_s=0))  # a new command has no cached states
        return main(["run", str(self.path / "spec.yml"), "--out", str(self.path / output_name), "--launcher", "slurm"])

    def get_calls(self, name):
        return [line for line in (self.path / "calls.txt").read_text().splitlines() if line.startswith(name)]

    def run_first_job(self, training_script):
        """Run submitit's side of job 7_0 in this process, with a shell script in place of training."""
        variables = {"SUBMITIT_EXECUTOR": "slurm", "SUBMITIT_FOLDER": "", "SLURM_JOB_ID": "7", "SLURM_PROCID": "0"}
        for name, value in (variables | {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}).items():
            self.monkeypatch.setenv(name, value)
        self.monkeypatch.setattr(processes, "TRAINING_COMMAND", ["sh", "-c", f"read arguments; {training_script}"])
        handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGCONT, signal.SIGUSR2)}
        try:
            process_job(self.log_directory)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    return MockCluster(tmp_path, monkeypatch)


@pytest.mark.parametrize(("signal_name", "exit_status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_interruption_cancels_the_jobs(cluster, signal_name, exit_status):
    assert cluster.run_sweep(signal_name) == exit_status
    assert cluster.get_calls("scancel") == ["scancel 7_0 7_1"]
    assert cluster.run_sweep("FAILED", initial_state="COMPLETING") == 1  # canceled jobs are not waited for
    assert len(cluster.get_calls("sbatch")) == 2


@pytest.mark.parametrize(("state", "submission_count"), [("PENDING", 1), ("RUNNING", 1), ("FAILED", 2), ("UNKNOWN", 2)])
def test_queued_jobs_are_not_submitted_again(cluster, state, submission_count, capsys, monkeypatch):
    def fail_then_wait(*args, wait=submitit.helpers.as_completed, **kwargs):
        (cluster.path / "state.txt").write_text("NODE_FAIL")
        return wait(*args, **kwargs)

    (cluster.path / "scancel_fails").touch()
    assert cluster.run_sweep("SIGINT") == 130
    assert "2 Slurm job(s) may still be queued" in capsys.readouterr().err
    monkeypatch.setattr(submitit.helpers, "as_completed", fail_then_wait)
    assert cluster.run_sweep("PENDING", initial_state=state) == 1
    assert len(cluster.get_calls("sbatch")) == submission_count
    assert "job 7_1 ended in the state NODE_FAIL" in capsys.readouterr().err


@pytest.mark.parametrize(("time", "minutes"), [("5", 5), ("10:00:00", 600)], ids=["time limit", "pre-emption"])
def test_signaled_job_stops_training_and_is_requeued(cluster, time, minutes):
    cluster.run_sweep("SIGINT", extra_lines=f"slurm: {{time: {time}}}")
    assert f"#SBATCH --time={minutes}\n" in (cluster.log_directory / "7_submission.sh").read_text()
    with pytest.raises(SystemExit):
        cluster.run_first_job(f"echo $$ > '{cluster.path}/pid'; kill -s USR2 $PPID; exec sleep 100")
    assert cluster.get_calls("scontrol") == ["scontrol requeue 7_0"]
    with pytest.raises(ProcessLookupError):
        os.kill(int((cluster.path / "pid").read_text()), 0)


def test_job_is_requeued_if_its_training_process_is_signaled_first(cluster, monkeypatch):
    cluster.run_sweep("SIGINT")
    monkeypatch.setattr(slurm, "time", SimpleNamespace(sleep=lambda seconds: signal.raise_signal(signal.SIGUSR2)))
    with pytest.raises(SystemExit):
        cluster.run_first_job("kill -s TERM $$")
    assert cluster.get_calls("scontrol") == ["scontrol requeue 7_0"]


def test_training_error_is_reported(cluster, capsys):
    cluster.run_sweep("SIGINT")
    cluster.run_first_job("echo out of memory; exit 3")
    assert cluster.run_sweep("FAILED") == 1
    assert "seed 0: out of memory (exit status 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"), [({"extra_lines": "slurm: {partiton: cpu}"}, "partiton"), ({"output_name": "5%j"}, "'%'")]
)
def test_invalid_submission_is_reported(cluster, options, message, capsys):
    assert cluster.run_sweep("FAILED", **options) == 2
    assert message in capsys.readouterr().err
    assert not (cluster.path / "calls.txt").exists()
