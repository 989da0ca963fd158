"""The paper's analyses, for any trained model. Needs matplotlib (the extra ``plots``)."""

from sb3_delayed.analysis.credit import CreditTrace, plot_credit, plot_point_reach, point_reach_credit, trace_credit
from sb3_delayed.analysis.variance import GradientVarianceCallback, plot_gradient_variance

__all__ = [
    "CreditTrace",
    "GradientVarianceCallback",
    "plot_credit",
    "plot_gradient_variance",
    "plot_point_reach",
    "point_reach_credit",
    "trace_credit",
]
