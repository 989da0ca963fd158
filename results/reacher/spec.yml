# The SAC family under each form of reward, with the paper's settings.
#   sb3-delayed run results/reacher/spec.yml --out results/reacher --jobs 2
tasks: [Reacher-v5]
methods:
  Dense SAC: {algo: sac, dense: true}
  SAC: sac
  HC-Singleton: {algo: hcsac, objective: paper, history: singleton}
  HC-Pairwise-1: {algo: hcsac, objective: paper, history: pairwise, history_kwargs: {k: 1}}
  HC-GRU: {algo: hcsac, objective: paper, history: gru}
  Q-RNN: {algo: trajsac, history: gru}
  Uniform split: {algo: ircr, rescale: false}
  IRCR: ircr
  RRD: rrd
delays:
  - 20
  - {interval: 20, aggregate: max}
  - {interval: 20, aggregate: square}
  - {interval: 20, overlap: 5}
seeds: 3
steps: 3e4
eval_every: 2000
eval_episodes: 20
final_evals: 3
checkpoint_seconds: 120
