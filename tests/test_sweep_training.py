"""What a training process does with one job: checkpoints, shared dense runs, warnings and provenance."""

import hashlib
import json
import shutil
import subprocess
import sys

import pytest

from sb3_delayed.experiments import training
from sb3_delayed.experiments.output_directory import OutputDirectory
from sb3_delayed.experiments.provenance import compute_source_digest, get_git_commit
from sb3_delayed.experiments.runs import Job, group_into_jobs
from sb3_delayed.experiments.spec import load_sweep

USER_MODULE = """
import warnings
from stable_baselines3 import SAC

class Interruptible(SAC):
    stop_step = None

    def train(self, *args, **kwargs):
        if self.num_timesteps == 8:
            warnings.warn("issued at step 8")
        if self.num_timesteps == Interruptible.stop_step:
            raise InterruptedError
        super().train(*args, **kwargs)
"""
SPEC = """
tasks: {Pendulum-v1: {env_kwargs: {g: 5}}}
methods: {Dense: {algo: training_module.Interruptible, dense: true}}
delays: [4, {interval: 4, aggregate: max}, {interval: [2, 5], aggregate: square, overlap: 1}]
seeds: 1
steps: 16
eval_every: 8
eval_episodes: 1
settings: {learning_starts: 4, train_freq: 4, buffer_size: 20, batch_size: 4, policy_kwargs: {net_arch: [4]}}
"""
pytestmark = pytest.mark.usefixtures("recwarn")  # the tests read warnings from the result files


@pytest.fixture
def job(tmp_path, monkeypatch):
    (tmp_path / "training_module.py").write_text(USER_MODULE)
    (tmp_path / "spec.yml").write_text(SPEC)
    monkeypatch.syspath_prepend(tmp_path)
    (job,) = group_into_jobs(entry.run for entry in load_sweep(tmp_path / "spec.yml").entries)
    yield job
    del sys.modules["training_module"]


def train_job(job, path, stop_step=None, checkpoint_seconds=100):
    """Train a job into ``path / "out"``, and return its results."""
    output_directory = OutputDirectory(path / "out")
    sys.modules["training_module"].Interruptible.stop_step = stop_step
    training.train_job(job, output_directory, path, checkpoint_seconds)
    return [json.loads(output_directory.get_result_path(run.name).read_text()) for run in job.runs]


def write_checkpoint(job, path):
    """Train a job until it has a checkpoint at step 8, and return that file's path."""
    with pytest.raises(InterruptedError):
        train_job(job, path, stop_step=12, checkpoint_seconds=0)
    return OutputDirectory(path / "out").get_checkpoint_path(job.name)


def get_returns(result):
    return [evaluation["return"] for evaluation in result["evaluations"]]


def test_shared_dense_job_gives_the_results_of_separate_jobs(job, tmp_path):
    actual = [get_returns(result) for result in train_job(job, tmp_path)]
    expected = [get_returns(train_job(Job((run,)), tmp_path / run.name)[0]) for run in job.runs]
    assert actual == expected
    assert len({value for returns in actual for value in returns}) == 6


def test_only_dense_runs_of_one_seed_share_a_job(tmp_path):
    (tmp_path / "spec.yml").write_text(
        "{tasks: Pendulum-v1, methods: {Dense: {algo: sac, dense: true}, SAC: sac}, seeds: 2, steps: 9,"
        " delays: [4, {interval: 4, aggregate: max}]}"
    )
    jobs = group_into_jobs(entry.run for entry in load_sweep(tmp_path / "spec.yml").entries)
    assert [(job.runs[0].dense, len(job.runs)) for job in jobs] == [(True, 2), (False, 1), (False, 1)] * 2


def test_resumed_job_keeps_evaluations_and_warnings_and_records_its_code(job, tmp_path):
    stale_path = write_checkpoint(job, tmp_path).with_name(".0123.tmp")
    stale_path.touch()
    (tmp_path / "training_module.py").write_text(USER_MODULE + "# edited")
    old_digest, new_digest = (
        hashlib.sha256(f"training_module.py\0{text}\0".encode()).hexdigest()[:12]
        for text in (USER_MODULE, USER_MODULE + "# edited")
    )
    for result in train_job(job, tmp_path):
        assert (result["resumed_at"], [evaluation["step"] for evaluation in result["evaluations"]]) == ([8], [8, 16])
        assert result["sources"].keys() == {"sb3_delayed", "training_module"}
        assert result["sources"]["training_module"] == new_digest
        assert "UserWarning: issued at step 8" in result["warnings"]
        assert any("before 8 ran other code" in text and old_digest in text for text in result["warnings"])
    assert not stale_path.exists()


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped byte"])
def test_corrupt_checkpoint_restarts_training(job, damage, tmp_path):
    job = Job(job.runs[:1])
    path = write_checkpoint(job, tmp_path)
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 0xFF * (damage == "flipped byte")
    path.write_bytes(contents[: {"empty": 0, "truncated": -20, "flipped byte": None}[damage]])
    (result,) = train_job(job, tmp_path)
    assert (result["resumed_at"], len(result["evaluations"])) == ([], 2)
    assert any("checkpoint was corrupt" in text for text in result["warnings"])


def test_failed_checkpoint_write_keeps_the_previous_file_and_no_other(job, tmp_path, monkeypatch):
    def save_partially(temporary_path, *args):
        temporary_path.write_bytes(b"partial")
        raise OSError("No space left on device")

    path = write_checkpoint(job, tmp_path)
    expected = path.read_bytes()
    monkeypatch.setattr(training, "save_checkpoint", save_partially)
    with pytest.raises(OSError, match="No space"):
        train_job(job, tmp_path, checkpoint_seconds=0)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == {path: expected}


def test_digest_and_commit_follow_the_source(tmp_path):
    def run_git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True).strip()

    module_path = tmp_path / "package/module.py"
    module_path.parent.mkdir()
    module_path.write_bytes(b"x = 1\n")
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--message", "Add a module"]):
        run_git(*arguments)
    installed_path = shutil.copytree(module_path.parent, tmp_path / "site-packages/package")
    (installed_path / "module.py").write_bytes(b"x = 1\r\n")
    commit, digest = run_git("log", "--format=%H"), compute_source_digest(installed_path)
    assert (get_git_commit(module_path.parent), compute_source_digest(module_path.parent)) == (commit, digest)
    assert get_git_commit(installed_path) is None
    module_path.write_bytes(b"x = 2\n")
    assert get_git_commit(module_path.parent) == f"{commit}-dirty"
    assert compute_source_digest(module_path.parent) != digest
