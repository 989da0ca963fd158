# Intervals longer than 20 steps, with the paper's settings.
#   sb3-delayed run results/long_intervals/spec.yml --out results/long_intervals --jobs 2
tasks: [HalfCheetah-v5]
methods:
  Dense SAC: {algo: sac, dense: true}
  HC-Singleton: {algo: hcsac, objective: paper, history: singleton}
  Uniform split: {algo: ircr, rescale: false}
  RRD: rrd
delays: [60, episode]
seeds: 3
steps: 1e5
eval_every: 5000
eval_episodes: 5
final_evals: 3
checkpoint_seconds: 120
