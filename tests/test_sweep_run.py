"""``sb3-delayed run``, with real processes, on a user-defined environment and algorithm."""

import gzip
import io
import json
import os
import pickle
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
import torch as th
from filelock import FileLock

from sb3_delayed import HCSAC
from sb3_delayed.experiments import processes
from sb3_delayed.experiments.checkpoints import load_checkpoint, save_checkpoint
from sb3_delayed.experiments.cli import main
from sb3_delayed.experiments.launchers import launch_with_joblib
from sb3_delayed.experiments.output_directory import OutputDirectory
from sb3_delayed.experiments.runs import group_into_jobs
from sb3_delayed.experiments.spec import load_sweep
from tests.envs import make_pendulum, make_small_model

USER_MODULE = '''
import os, time, warnings
import gymnasium as gym
import numpy as np
from sb3_delayed import HCSAC

class Count(gym.Env):
    """Return the rewards 1, 2, 3 and 4 for any actions."""
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.t = 0
        warnings.warn("Count was reset")
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), float(self.t), self.t == 4, False, {}

    def close(self):
        if "STALL" in os.environ:
            open(f"{os.environ['STALL']}.closed.{os.getpid()}", "w").close()

class Masked(Count):
    """The reward is the action, and only action 1 is valid."""
    action_space = gym.spaces.Discrete(9)

    def action_masks(self):
        return np.arange(9) == 1

    def step(self, action):
        observation, _, terminated, truncated, info = super().step(action)
        assert action == 1
        return observation, float(action), terminated, truncated, info

class Crashing(HCSAC):
    def train(self, *args, **kwargs):
        os._exit(7)

class Stalling(HCSAC):
    def train(self, *args, **kwargs):
        assert self.replay_buffer.size() == self.num_timesteps
        if self.num_timesteps == 25 and "STALL" in os.environ:
            os.symlink(str(os.getpid()), os.environ["STALL"])
            time.sleep(100)
        super().train(*args, **kwargs)

gym.register("Count-v0", Count)
gym.register("Masked-v0", Masked)
'''
SPEC = """
tasks: ["user_module:Count-v0"]
delays: [{interval: 2, aggregate: max}]
seeds: 1
steps: 40
eval_every: 20
checkpoint_seconds: 0
settings: {learning_starts: 20, buffer_size: 100, batch_size: 8, policy_kwargs: {net_arch: [4]}}
methods:
  Dense: {algo: sac, dense: true}
"""


@pytest.fixture
def write_spec(tmp_path):
    """Return a function that writes a spec with additional methods and returns the arguments that run it."""
    (tmp_path / "user_module.py").write_text(USER_MODULE)

    def write(methods=""):
        (tmp_path / "spec.yml").write_text(SPEC + methods)
        return ["run", str(tmp_path / "spec.yml"), "--out", str(tmp_path / "out")]

    return write


def test_crash_is_isolated_and_rerun_trains_only_missing_runs(write_spec, tmp_path, capsys):
    assert main([*write_spec("  Bad: user_module.Crashing\n  HC: hcsac"), "--jobs", "2"]) == 1
    errors = capsys.readouterr().err
    assert "Bad | seed 0" in errors
    assert errors.count("seed 0: UserWarning: Count was reset") == 1
    logs = [path.read_text() for path in (tmp_path / "out/run_logs").iterdir()]
    assert ["Count was reset" in log for log in logs] == [True, True]
    scores = pd.read_csv(tmp_path / "out/scores.csv")
    assert scores[["method", "seed", "score"]].values.tolist() == [["Dense", 0, 60], ["HC", 0, 60]]  # 10 × (2 + 4)
    assert {"settings", "torch_version", "sb3_delayed_version", "commit", "sources"} <= set(scores)
    assert all(th.cpu.get_capabilities()["cpu_name"] in machine for machine in scores["machine"])
    assert pd.read_csv(tmp_path / "out/curves.csv")["step"].tolist() == [20, 40, 20, 40]

    assert main(write_spec("  Renamed: hcsac")) == 0
    assert "2 finished, 0 to train" in capsys.readouterr().out
    assert main([*write_spec("  HC: {algo: hcsac, gamma: 0.5}"), "--methods", "Dense"]) == 0
    assert "1 finished run(s) are no longer in this spec" in capsys.readouterr().err
    assert main(["report", str(tmp_path / "out")]) == 0
    report = capsys.readouterr().out
    assert "1 of 2 runs have finished" in report  # the result under the old gamma is not shown
    assert "UserWarning: Count was reset" in report


def test_masks_hold_in_training_and_in_evaluation(write_spec, tmp_path):
    arguments = write_spec()
    (tmp_path / "spec.yml").write_text(
        "{tasks: ['user_module:Masked-v0'], methods: [maskableppo, hcmaskableppo], delays: [episode], seeds: 1,"
        " steps: 32, eval_every: 32, settings: {n_steps: 8, batch_size: 8}}"
    )
    assert main(arguments) == 0
    assert pd.read_csv(tmp_path / "out/scores.csv")["score"].tolist() == [4, 4]


def wait_until(predicate, timeout=300):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_killed_sweep_stops_training_keeps_results_and_resumes(write_spec, tmp_path, capsys):
    arguments, marker_path = write_spec("  Slow: user_module.Stalling"), tmp_path / "stalled"
    command = [sys.executable, "-m", "sb3_delayed.experiments", *arguments]
    with subprocess.Popen(command, env=os.environ | {"STALL": str(marker_path)}) as process:
        wait_until(lambda: marker_path.is_symlink() or process.poll() is not None)
        assert main(["report", str(tmp_path / "out")]) == 0  # while it runs
        process.kill()  # not its training process, whose id is the link's target
    wait_until((tmp_path / f"stalled.closed.{marker_path.readlink()}").exists, timeout=60)
    assert main(arguments) == 0
    assert "1 finished, 1 to train" in capsys.readouterr().out
    (result,) = (json.loads(path.read_text()) for path in tmp_path.glob("out/runs/*stalling*"))
    assert (result["resumed_at"], [entry["step"] for entry in result["evaluations"]]) == ([24], [20, 40])


@pytest.mark.parametrize("release", ["current", "0.1.0"])
def test_checkpoint_restores_model_and_replay_buffer(release, tmp_path):
    model, path = make_small_model(HCSAC, make_pendulum()).learn(40), tmp_path / "checkpoint"
    if release == "current":
        save_checkpoint(path, model, {"seconds": 3})
    else:
        archive, buffer = io.BytesIO(), io.BytesIO()
        model.save(archive), model.save_replay_buffer(buffer)
        path.write_bytes(gzip.compress(pickle.dumps(({"seconds": 3}, archive.getvalue(), buffer.getvalue(), {}))))
    loaded, progress = load_checkpoint(path, HCSAC, model.env, "cpu")
    assert (progress, loaded.replay_buffer.size()) == ({"seconds": 3}, 40)
    assert (loaded.replay_buffer.observations == model.replay_buffer.observations).all()
    assert (loaded.policy.parameters_to_vector() == model.policy.parameters_to_vector()).all()


@pytest.mark.parametrize(("signal_number", "exit_status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_signal_terminates_training_processes(signal_number, exit_status, write_spec, tmp_path, monkeypatch):
    pid_path = tmp_path / "pids"
    script = (  # the second process to start signals the command
        f"read arguments; echo $$ >> '{pid_path}'; [ $(wc -l < '{pid_path}') -ge 2 ] && mkdir '{tmp_path}/signaled' "
        f"&& kill -{signal_number:d} $PPID; exec sleep 100"
    )
    monkeypatch.setattr(processes, "TRAINING_COMMAND", ["sh", "-c", script])
    assert main([*write_spec("  SAC: sac\n  HC: hcsac"), "--jobs", "2"]) == exit_status
    pids = pid_path.read_text().split()
    assert len(pids) == 2
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_job_of_concurrent_command_is_deferred_and_not_trained_again(write_spec, tmp_path, monkeypatch):
    write_spec("  SAC: sac")
    locked_job, other_job = group_into_jobs(entry.run for entry in load_sweep(tmp_path / "spec.yml").entries)
    output_directory = OutputDirectory(tmp_path / "out")
    monkeypatch.setattr(processes, "TRAINING_COMMAND", ["sh", "-c", "exit 3"])
    outcomes = launch_with_joblib(processes.JobExecutor(output_directory, tmp_path, 0), [locked_job, other_job], 1)
    with FileLock(tmp_path / f"out/unfinished/{locked_job.name}.lock"):
        first_outcome = next(outcomes)
        output_directory.write_json(output_directory.get_result_path(locked_job.name), {})
    assert (first_outcome.job, first_outcome.exit_status) == (other_job, 3)
    assert list(outcomes) == [(locked_job, None, None)]


def test_submitit_local_launcher(write_spec, tmp_path):
    assert main([*write_spec(), "--launcher", "submitit-local"]) == 0
    assert pd.read_csv(tmp_path / "out/scores.csv")["score"].tolist() == [60]
