"""The mixins on SBX's algorithms, whose networks are in JAX. The ``benchmark`` extra installs SBX."""

import pytest

from sb3_delayed import DelayedReward, OffPolicyRedistributionMixin, OnPolicyRedistributionMixin
from tests.envs import compute_match_score
from tests.test_learning import MisleadingEnv

sbx = pytest.importorskip("sbx")


@pytest.mark.parametrize(
    ("mixin", "name", "options"),
    [
        (OffPolicyRedistributionMixin, "SAC", {"learning_starts": 1500, "batch_size": 64, "ent_coef": 0.02}),
        (OnPolicyRedistributionMixin, "PPO", {"n_steps": 250, "batch_size": 250}),
    ],
)
def test_the_mixin_learns_where_its_base_algorithm_does_not(mixin, name, options, tmp_path):
    def train(cls):
        env, policy_kwargs = DelayedReward(MisleadingEnv(10, 4, horizon=50), 10), {"net_arch": [16]}
        model = cls("MlpPolicy", env, gamma=0.5, learning_rate=0.01, policy_kwargs=policy_kwargs, seed=0, **options)
        return model.learn(2000)

    cls = type("Redistributing", (mixin, getattr(sbx, name)), {})
    model = train(cls)
    model.save(tmp_path / "model")
    loaded = cls.load(tmp_path / "model")
    assert compute_match_score(loaded) > 0.5 > compute_match_score(train(getattr(sbx, name)))
    assert loaded.redistributor.interval_count == model.redistributor.interval_count > 0
