# Figure 3: HC against earlier methods. The overlaps give its last panel.
tasks:
  - Hopper-v5
  - HalfCheetah-v5
  - Walker2d-v5
  - Ant-v5
  - Reacher-v5
methods:
  Dense SAC: {algo: sac, dense: true}
  HC-Pairwise-1: {algo: hcsac, objective: paper, history: pairwise, history_kwargs: {k: 1}}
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
