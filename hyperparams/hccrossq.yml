# Any environment with continuous actions: sb3-contrib's defaults. It adds no delay.
default: &default
  policy: MlpPolicy
  n_timesteps: !!float 1e6

# On an Atari id, RL Zoo requires this entry and ignores default.
atari: *default

DelayedPendulum-v1:
  policy: MlpPolicy
  n_timesteps: 20000
  policy_kwargs: {net_arch: [256, 256]}
