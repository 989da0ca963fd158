# Any environment with discrete actions: SB3's defaults. It adds no delay.
default:
  policy: MlpPolicy
  n_timesteps: !!float 1e6

# Any Atari id: RL Zoo's settings for DQN. It adds no delay.
atari:
  policy: CnnPolicy
  n_timesteps: !!float 1e7
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  buffer_size: 100000
  learning_rate: !!float 1e-4
  batch_size: 32
  learning_starts: 100000
  target_update_interval: 1000
  train_freq: 4
  gradient_steps: 1
  exploration_fraction: 0.1
  exploration_final_eps: 0.01
