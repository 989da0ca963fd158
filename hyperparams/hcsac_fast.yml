# For a result in the least time, where the environment's steps are cheap: small networks, high learning rates, and
# an update for every second step. Pass it to RL Zoo as --conf-file, or to a sweep's method as hyperparams.
default: &default
  policy: MlpPolicy
  n_timesteps: !!float 2e5
  learning_rate: !!float 1.5e-3
  batch_size: 128
  learning_starts: 5000
  train_freq: 2
  tau: 0.01
  policy_kwargs: {net_arch: [128, 128]}

# On an Atari id, RL Zoo requires this entry and ignores default.
atari: *default
