"""The code in the README, the docs and examples/ runs, with shortened training. Their links and tables are current."""

import re
import runpy
import sys

import pytest
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from benchmarks.report import PAGES, ROOT, format_headline, insert_tables


def extract_code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", list(filter(extract_code_blocks, PAGES)), ids=lambda page: page.name)
def test_code_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for cls in (OffPolicyAlgorithm, OnPolicyAlgorithm):

        def learn(self, total_timesteps, original=cls.learn, **options):
            return original(self, min(total_timesteps, 110), **options)

        monkeypatch.setattr(cls, "learn", learn)
    if page.name == "saving.md":
        pytest.importorskip("onnxruntime", reason="it has no wheel for Python 3.15")
    namespace = {}
    for block in extract_code_blocks(page):
        exec(block.replace("every=250", "every=5"), namespace)
    if "model" in namespace:
        assert namespace["model"].num_timesteps > 0
    elif "redistributor" in namespace:
        assert namespace["step_rewards"].sum() == pytest.approx(namespace["episodes"][0].rewards.sum(), rel=1e-5)
    else:
        assert "register" in namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_are_those_of_the_stored_runs(page):
    text = page.read_text(encoding="utf-8")
    assert insert_tables(text) == text, "run python -m benchmarks.report"


def test_a_stale_table_is_replaced():
    text = insert_tables("a\n<!-- table: headline -->\nstale\n<!-- end -->\nb")
    assert text == f"a\n<!-- table: headline -->\n\n{format_headline()}\n\n<!-- end -->\nb"


EXAMPLES = {
    "demo": ("--steps 200", "Saved demo.png", ["demo.png"]),
    "gradient_variance": ("--steps 40 --seeds 1 --out .", "| Q-RNN |", ["variance.png"]),
    "greenhouse": ("--steps 120", "MarkIntervals(env, every=14)", []),
    "job_shop": ("--steps 100 --seeds 1", "HCMaskablePPO: the makespan exceeds", []),
    "late_conversions": ("--steps 150", "HCDQN shows the right offer", []),
    "logged_episodes": ("--episodes 3 --steps 110 --seeds 1", "With the log", ["credit.png"]),
    "point_reach": ("--steps 100 --seeds 1 --out .", "Q-RNN, seed 0", ["curves.png", "heat_map.png", "variance.png"]),
}


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.stem)
def test_examples(script, tmp_path, monkeypatch, capsys):
    arguments, expected_output, expected_images = EXAMPLES[script.stem]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script), *arguments.split()])
    runpy.run_path(str(script), run_name="__main__")
    assert expected_output in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.glob("*.png")) == expected_images
