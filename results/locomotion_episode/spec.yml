# The paper's four tasks with one reward an episode, under the fast preset. On a dense reward, HCSAC is SAC.
# The dense runs are those of ../locomotion_interval_20: copy their files into runs/ to avoid training them twice.
#   sb3-delayed run results/locomotion_episode/spec.yml --out results/locomotion_episode --jobs 2
tasks:
  HalfCheetah: HalfCheetah-v5
  Hopper: Hopper-v5
  Walker2d: Walker2d-v5
  Ant: {env: Ant-v5, env_kwargs: {include_cfrc_ext_in_observation: false}}
methods:
  Dense SAC: {algo: hcsac, dense: true, hyperparams: &fast ../../hyperparams/hcsac_fast.yml}
  RRD: {algo: rrd, hyperparams: *fast}
  HCSAC: {algo: hcsac, hyperparams: *fast}
delays: [episode]
seeds: [10, 11, 12, 13, 14]
steps: 3e5
eval_every: 15000
final_evals: 5
checkpoint_seconds: 120
