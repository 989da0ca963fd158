# The paper's settings, for a tenth of its steps.
#   sb3-delayed run results/halfcheetah/spec.yml --out results/halfcheetah --jobs 2
tasks: [HalfCheetah-v5]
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
  RUDDER: rudder
  LIRPG: lirpg
  TD3: td3
  HC-Singleton (TD3): {algo: hctd3, objective: paper, history: singleton}
delays: [20]
seeds: 3
steps: 1e5
eval_every: 5000
eval_episodes: 5
final_evals: 3
checkpoint_seconds: 120
