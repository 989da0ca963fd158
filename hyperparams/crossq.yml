# Plain CrossQ for sb3-delayed sweeps, matched to hccrossq.yml. RL Zoo keeps using its own file for CrossQ.

# Any environment with continuous actions: sb3-contrib's defaults. It adds no delay.
default:
  policy: MlpPolicy
  n_timesteps: !!float 1e6

DelayedPendulum-v1:
  policy: MlpPolicy
  n_timesteps: 20000
  policy_kwargs: {net_arch: [256, 256]}
