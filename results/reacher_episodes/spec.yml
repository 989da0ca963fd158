# Reacher with one reward in each 50-step episode, which is also what an interval of 60 gives.
#   sb3-delayed run results/reacher_episodes/spec.yml --out results/reacher_episodes --jobs 2
tasks: [Reacher-v5]
methods:
  Dense SAC: {algo: sac, dense: true}
  HC-Singleton: {algo: hcsac, objective: paper, history: singleton}
  Uniform split: {algo: ircr, rescale: false}
  RRD: rrd
delays: [episode]
seeds: 3
steps: 3e4
eval_every: 2000
eval_episodes: 20
final_evals: 3
checkpoint_seconds: 120
