# Figure 6: the methods on TD3. The paper's text does not give the interval; this takes 20.
tasks:
  - Hopper-v5
  - HalfCheetah-v5
  - Walker2d-v5
  - Ant-v5
methods:
  Dense SAC: {algo: sac, dense: true}
  TD3: td3
  Q-RNN (TD3): {algo: trajtd3, history: gru}
  HC-Singleton (TD3): {algo: hctd3, objective: paper, history: singleton}
  HC-Pairwise-1 (TD3): {algo: hctd3, objective: paper, history: pairwise, history_kwargs: {k: 1}}
delays:
  - 20
seeds: 7
steps: 1e6
eval_every: 1e4
eval_episodes: 10
final_evals: 1
slurm: {time: 2160, mem: 8G}  # minutes
