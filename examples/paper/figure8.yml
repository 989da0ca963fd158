# Figure 8: the same networks with and without the split into H and C.
tasks:
  - Hopper-v5
  - HalfCheetah-v5
  - Walker2d-v5
  - Ant-v5
methods:
  Dense SAC: {algo: sac, dense: true}
  Q-RNN: {algo: trajsac, history: gru}
  Q-Singleton: {algo: trajsac, history: singleton}
  Q-Pairwise-1: {algo: trajsac, history: pairwise}
  HC-Singleton: {algo: hcsac, objective: paper, history: singleton}
  HC-Pairwise-1: {algo: hcsac, objective: paper, history: pairwise, history_kwargs: {k: 1}}
delays:
  - 20
seeds: 6
steps: 1e6
eval_every: 1e4
eval_episodes: 10
final_evals: 1
slurm: {time: 2160, mem: 8G}  # minutes
