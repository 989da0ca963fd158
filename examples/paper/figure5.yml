# Figure 5: rewards that are not sums. The paper's text does not give the interval; this takes 20.
tasks:
  - Hopper-v5
  - HalfCheetah-v5
  - Walker2d-v5
  - Ant-v5
methods:
  Dense SAC: {algo: sac, dense: true}
  SAC: sac
  Q-RNN: {algo: trajsac, history: gru}
  HC-Singleton: {algo: hcsac, objective: paper, history: singleton}
  HC-Pairwise-1: {algo: hcsac, objective: paper, history: pairwise, history_kwargs: {k: 1}}
  HC-Pairwise-3: {algo: hcsac, objective: paper, history: pairwise, history_kwargs: {k: 3}}
  HC-GRU: {algo: hcsac, objective: paper, history: gru}
delays:
  - {interval: 20, aggregate: max}
  - {interval: 20, aggregate: square}
seeds: 7
steps: 1e6
eval_every: 1e4
eval_episodes: 10
final_evals: 1
slurm: {time: 2160, mem: 8G}  # minutes
