# Overlays the finetune preset with a training on 32,000 images, and measures one cell at the
# paper's 50,000 samples. It extends the training of cifar10-finetune-cpu.yaml.
seed: 2027
grid:
  eta: [0.0]
  steps: [10]
training:
  seed: 0
  steps: 1000
  batch_size: 32
  learning_rate: 0.0001
  warmup_steps: 20
  stratified_timesteps: true
  checkpoint_minutes: 5
