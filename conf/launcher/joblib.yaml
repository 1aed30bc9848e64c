# @package _global_
# Jobs side by side on this machine, spread over its GPUs. Needs the `joblib` extra; see docs/clusters.md.
defaults:
  - override /hydra/launcher: joblib

hydra:
  mode: MULTIRUN
  launcher:
    n_jobs: 0 # one for each GPU, or with no GPU one for each core
    batch_size: "1"
