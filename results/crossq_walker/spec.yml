# CrossQ on Walker2d with one reward an episode, with small networks. On a dense reward, HCCrossQ is CrossQ.
# The stored runs shared their processor, so their recorded times do not compare.
#   sb3-delayed run results/crossq_walker/spec.yml --out results/crossq_walker --jobs 2
tasks:
  Walker2d: Walker2d-v5
methods:
  Dense CrossQ: &settings
    algo: hccrossq
    dense: true
    batch_size: 128
    learning_starts: 5000
    train_freq: 2
    policy_kwargs: {net_arch: [128, 128]}
  HCCrossQ: {<<: *settings, dense: false}
  CrossQ: {<<: *settings, algo: crossq, dense: false}
delays: [episode]
seeds: [10, 11, 12, 13, 14]
steps: 1e5
eval_every: 5000
final_evals: 5
checkpoint_seconds: 120
