# Any environment with continuous actions: SB3's defaults. It adds no delay.
default: &default
  policy: MlpPolicy
  n_timesteps: !!float 1e6

# On an Atari id, RL Zoo requires this entry and ignores default.
atari: *default

DelayedPendulum-v1:
  policy: MlpPolicy
  n_timesteps: 20000
  learning_rate: !!float 1e-3

# The paper's settings (appendix D). It does not give learning_starts. For its loss, add objective: paper.
DelayedHalfCheetah-v5: &paper
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  env_wrapper: sb3_delayed.IntervalPhase
  learning_rate: !!float 3e-4
  batch_size: 128
  learning_starts: 5000
  history: singleton

DelayedHopper-v5: *paper
DelayedWalker2d-v5: *paper
DelayedAnt-v5: *paper
DelayedReacher-v5: *paper
PointReach-v0: *paper
