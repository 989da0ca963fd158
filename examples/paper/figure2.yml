# Figure 2: the forms of H against Q-RNN and SAC (a), and without the regularizer (b).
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
  HC-Singleton, no regularizer: {algo: hcsac, objective: paper, history: singleton, reg_coef: 0}
  HC-Pairwise-1, no regularizer: {algo: hcsac, objective: paper, history: pairwise, history_kwargs: {k: 1}, reg_coef: 0}
  HC-Pairwise-3, no regularizer: {algo: hcsac, objective: paper, history: pairwise, history_kwargs: {k: 3}, reg_coef: 0}
  HC-GRU, no regularizer: {algo: hcsac, objective: paper, history: gru, reg_coef: 0}
delays:
  - [15, 20]
seeds: 7
steps: 1e6
eval_every: 1e4
eval_episodes: 10
final_evals: 1
slurm: {time: 2160, mem: 8G}  # minutes
