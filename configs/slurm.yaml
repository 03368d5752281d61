# The runs are distributed among four SLURM jobs. `segtrial up --host 0.0.0.0` must be running on this workspace.
#   segtrial compare DATA -c configs/slurm.yaml
minutes: 120
compare:
  seeds: 5
  labelled: [8, 32]
  ceiling: true
cluster:
  workers: 4
  slurm:
    partition: gpu
    gpus: 2
    cores: 8
    memory_gb: 64
    minutes: 240
