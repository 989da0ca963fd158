# Figures 9 (relative performance) and 10 (learning curves): intervals that overlap.
tasks:
  - Hopper-v5
  - HalfCheetah-v5
  - Walker2d-v5
  - Ant-v5
  - Reacher-v5
methods:
  Dense SAC: {algo: sac, dense: true}
  HC-Singleton: {algo: hcsac, objective: paper, history: singleton}
  HC-Pairwise-1: {algo: hcsac, objective: paper, history: pairwise, history_kwargs: {k: 1}}
  HC-Pairwise-3: {algo: hcsac, objective: paper, history: pairwise, history_kwargs: {k: 3}}
  HC-GRU: {algo: hcsac, objective: paper, history: gru}
  IRCR: ircr
  RUDDER: rudder
  LIRPG: lirpg
delays:
  - 20
  - {interval: 20, overlap: 5}
  - {interval: 20, overlap: 10}
seeds: 7
steps: 1e6
eval_every: 1e4
eval_episodes: 10
final_evals: 1
slurm: {time: 2160, mem: 8G}  # minutes
