# Overlays the finetune preset with a training that two CPU cores can finish in an hour, and
# measures one cell on the seeds of cifar10-hub.yaml.
grid:
  eta: [0.0]
  steps: [10]
sampling:
  n: 2048
training:
  steps: 272
  batch_size: 32
  learning_rate: 0.0001
  warmup_steps: 20
  stratified_timesteps: true
  checkpoint_minutes: 5
