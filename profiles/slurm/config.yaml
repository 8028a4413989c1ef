# ddim-repro run paper -- --profile slurm
# Copy this directory to change it. Memory is in MB and time in minutes. A job that is cancelled,
# pre-empted or timed out is resubmitted up to `retries` times, and resumes from its last shard or
# checkpoint. `ddim-repro run` renews the retries for as long as a training makes progress.
executor: slurm
jobs: 32
retries: 10
latency-wait: 60

default-resources:
  mem_mb: 8000
  runtime: 60
  nodes: 1   # otherwise Slurm may spread the GPUs of one job over several nodes
  # slurm_partition: gpu
  # slurm_account: mine

set-resources:
  reference: {gpu: 1, mem_mb: 12000, runtime: 120}
  train: {gpu: 1, mem_mb: 24000, runtime: 1440}   # it uses all the GPUs that it is given
  screen: {gpu: 1, mem_mb: 16000, runtime: 480}
  sample: {gpu: 1, mem_mb: 12000, runtime: 240}
  features: {gpu: 1, mem_mb: 12000, runtime: 120}
  fid: {mem_mb: 8000, runtime: 120}
  external: {gpu: 1, mem_mb: 12000, runtime: 120}
  table2: {gpu: 1, mem_mb: 12000, runtime: 480}
  report: {gpu: 1, mem_mb: 8000, runtime: 30}

set-threads:
  reference: 4
  train: 4
  screen: 4
  sample: 4
  features: 4
  fid: 4
  external: 4
  table2: 4
  report: 4
