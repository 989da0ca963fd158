# On-policy methods with one reward an episode. All have the settings that RL Zoo tuned for PPO on the dense tasks.
#   sb3-delayed run results/ppo_episode/spec.yml --out results/ppo_episode --jobs 2
tasks:
  HalfCheetah: HalfCheetah-v5
  Hopper: Hopper-v5
  Reacher: Reacher-v5
methods:
  Dense PPO: {algo: ppo, dense: true, hyperparams: &tuned ../../hyperparams/hcppo.yml}
  PPO: {algo: ppo, hyperparams: *tuned}
  RUDDER: {algo: rudder, hyperparams: *tuned}
  HCPPO: {algo: hcppo}
delays: [episode]
seeds: [10, 11, 12, 13, 14]
steps: 5e4
eval_every: 5000
eval_episodes: 3
final_evals: 2
