# Interval rewards that are not sums, with the paper's settings.
#   sb3-delayed run results/forms/spec.yml --out results/forms --jobs 2
tasks: [HalfCheetah-v5]
methods:
  Dense SAC: {algo: sac, dense: true}
  HC-Singleton: {algo: hcsac, objective: paper, history: singleton}
  Uniform split: {algo: ircr, rescale: false}
  RRD: rrd
delays:
  - {interval: 20, aggregate: max}
  - {interval: 20, aggregate: square}
seeds: 3
steps: 1e5
eval_every: 5000
eval_episodes: 5
final_evals: 3
checkpoint_seconds: 120
