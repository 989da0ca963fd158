# Plain TQC for sb3-delayed sweeps, matched to hctqc.yml. RL Zoo keeps using its own file for TQC.

# Any environment with continuous actions: sb3-contrib's defaults. It adds no delay.
default:
  policy: MlpPolicy
  n_timesteps: !!float 1e6

DelayedPendulum-v1:
  policy: MlpPolicy
  n_timesteps: 20000
  learning_rate: !!float 1e-3
