"""The HC algorithms: a mixin on each base algorithm."""

from sb3_contrib import TQC, CrossQ, MaskablePPO
from stable_baselines3 import DQN, PPO, SAC, TD3

from sb3_delayed.algorithms.off_policy import OffPolicyRedistributionMixin
from sb3_delayed.algorithms.on_policy import OnPolicyRedistributionMixin
from sb3_delayed.signatures import inherit_signature


@inherit_signature
class HCSAC(OffPolicyRedistributionMixin, SAC):
    """
    SAC for delayed rewards, with Q = H(history in the interval) + C(state, action) (Han et al., ICML 2022).

    It takes every argument of SB3's ``SAC``, and these keywords.

    :param history: H's network: ``"singleton"``, ``"pairwise"``, ``"gru"``, or a subclass of ``HistoryNetwork``
    :param history_kwargs: that network's options, such as ``dict(k=3)`` for Pairwise-3
    :param reg_coef: λ in Eq. 8, the weight of H's error on interval rewards; None takes the network's default.
        Under ``"spread"``, only 0 has an effect: it freezes the reward model
    :param objective: ``"spread"`` redistributes each interval's reward over its steps by a reward model;
        ``"paper"`` is Eq. 8 of the paper
    :param overlap: how many steps before its interval a reward may depend on
    :param detect_prizes: under ``"spread"``, leave rewards where they arrive if the last transition alone predicts
        them, as it does for reaching a goal; False always redistributes
    """


@inherit_signature
class HCTD3(OffPolicyRedistributionMixin, TD3):
    """TD3 for delayed rewards. It takes every argument of SB3's ``TD3``, and the keywords of ``HCSAC``."""


@inherit_signature
class HCTQC(OffPolicyRedistributionMixin, TQC):
    """TQC for delayed rewards. It takes every argument of sb3-contrib's ``TQC``, and the keywords of ``HCSAC``."""


@inherit_signature
class HCCrossQ(OffPolicyRedistributionMixin, CrossQ):
    """CrossQ for delayed rewards. It takes every argument of sb3-contrib's ``CrossQ``, and ``HCSAC``'s keywords."""


@inherit_signature
class HCDQN(OffPolicyRedistributionMixin, DQN):
    """DQN for delayed rewards. It takes every argument of SB3's ``DQN``, and the keywords of ``HCSAC``."""


@inherit_signature
class HCPPO(OnPolicyRedistributionMixin, PPO):
    """
    PPO on redistributed rewards.

    It takes every argument of SB3's ``PPO``, and ``HCSAC``'s keywords ``history``, ``history_kwargs``, ``overlap`` and
    ``detect_prizes``.
    """


@inherit_signature
class HCMaskablePPO(OnPolicyRedistributionMixin, MaskablePPO):
    """``HCPPO`` with action masks. It takes every argument of sb3-contrib's ``MaskablePPO``, and the same keywords."""
