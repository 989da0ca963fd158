# Adds no delay. For Dict observations, pass --hyperparams policy:"'MultiInputPolicy'".
default: &default
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  # Observations are not normalized, because VecNormalize does not support discrete ones.
  normalize: "dict(norm_obs=False, norm_reward=True)"

# On an Atari id, RL Zoo requires this entry and ignores default.
atari: *default

# HalfCheetah, Hopper and Reacher have the values that RL Zoo tuned for PPO on the dense tasks.
DelayedHalfCheetah-v5:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  normalize: true
  n_steps: 512
  batch_size: 64
  n_epochs: 20
  gamma: 0.98
  gae_lambda: 0.92
  learning_rate: !!float 2.0633e-5
  clip_range: 0.1
  ent_coef: 0.000401762
  vf_coef: 0.58096
  max_grad_norm: 0.8
  policy_kwargs: &wide "dict(log_std_init=-2, ortho_init=False, activation_fn=nn.ReLU, net_arch=[256, 256])"

DelayedHopper-v5:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  normalize: true
  n_steps: 512
  batch_size: 32
  n_epochs: 5
  gamma: 0.999
  gae_lambda: 0.99
  learning_rate: !!float 9.80828e-5
  clip_range: 0.2
  ent_coef: 0.00229519
  vf_coef: 0.835671
  max_grad_norm: 0.7
  policy_kwargs: *wide

DelayedReacher-v5:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  normalize: true
  n_steps: 512
  batch_size: 32
  n_epochs: 5
  gamma: 0.9
  gae_lambda: 1.0
  learning_rate: 0.000104019
  clip_range: 0.3
  ent_coef: !!float 7.52585e-8
  vf_coef: 0.950368
  max_grad_norm: 0.9

DelayedWalker2d-v5: &mujoco
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  normalize: true

DelayedAnt-v5: *mujoco

DelayedPendulum-v1:
  policy: MlpPolicy
  n_timesteps: !!float 2e5
  normalize: true
  n_envs: 4
  n_steps: 512
  batch_size: 128
  gamma: 0.95
  learning_rate: !!float 1e-3
  use_sde: true
  sde_sample_freq: 4
