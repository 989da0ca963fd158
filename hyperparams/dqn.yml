# Plain DQN for sb3-delayed sweeps, matched to hcdqn.yml. RL Zoo keeps using its own file for DQN.

# Any environment with discrete actions: SB3's defaults. It adds no delay.
default:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
