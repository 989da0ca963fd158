# The paper's four tasks with a reward every 20 steps, under the fast preset. On a dense reward, HCSAC is SAC.
# HC-Singleton and SAC observe the phase, as in the paper.
#   sb3-delayed run results/locomotion_interval_20/spec.yml --out results/locomotion_interval_20 --jobs 2
tasks:
  HalfCheetah: HalfCheetah-v5
  Hopper: Hopper-v5
  Walker2d: Walker2d-v5
  Ant: {env: Ant-v5, env_kwargs: {include_cfrc_ext_in_observation: false}}
methods:
  Dense SAC: {algo: hcsac, dense: true, hyperparams: &fast ../../hyperparams/hcsac_fast.yml}
  HC-Singleton: {algo: hcsac, objective: paper, env_wrapper: sb3_delayed.IntervalPhase, hyperparams: *fast}
  SAC: {algo: sac, env_wrapper: sb3_delayed.IntervalPhase, hyperparams: *fast}
  HCSAC: {algo: hcsac, hyperparams: *fast}
delays: [20]
seeds: [10, 11, 12, 13, 14]
steps: 3e5
eval_every: 15000
final_evals: 5
checkpoint_seconds: 120
