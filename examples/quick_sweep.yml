# Does HC help when Pendulum's reward comes every 20 steps? Small networks and two seeds give a first answer.
#   sb3-delayed run examples/quick_sweep.yml --out runs --jobs 2
#   sb3-delayed report runs
tasks:
  Pendulum-v1: {offset: 1200}  # returns are negative, and a random policy scores about -1200
methods:
  Dense SAC: {algo: sac, dense: true}
  SAC: sac
  HCSAC: hcsac
delays: [20]
seeds: 2
steps: 6000
eval_every: 500
final_evals: 2
settings:
  learning_rate: 3e-3
  batch_size: 128
  policy_kwargs: {net_arch: [64, 64]}
