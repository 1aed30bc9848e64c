# @package _global_
# A Slurm job array, with one GPU for each config. Needs the `slurm` extra; see docs/clusters.md.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  mode: MULTIRUN
  sweeper:
    max_batch_size: 1000 # Slurm's default MaxArraySize is 1001
  launcher:
    gpus_per_node: 1
    cpus_per_task: 4
    mem_gb: 16
    timeout_min: 30
    array_parallelism: 32
