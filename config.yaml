# Table 1 of "Denoising Diffusion Implicit Models": both models trained, all 50 cells.
# Presets and your own files overlay this one, so they contain only the settings that they change.
# Relative paths are resolved against the working directory. docs/config.md describes each key.

out: null                 # null: results/<name of the last preset or file>
seed: 0                   # the random seed of training and sampling
device: auto              # auto uses every visible GPU; cpu uses none
only: null                # null runs every data set below; [cifar10] runs only that one

datasets:
  cifar10:
    images: null          # null downloads them; or an official archive or its directory
    reference: null       # null uses `images`; or other images, or an .npz of mu and sigma
    model: train          # or a hub name, a diffusers directory, a checkpoint, or module:function
    other_models: {}      # further models in the same table, as {label: source}
    init_from: null       # with `model: train`, the model to fine-tune; it replaces `network`
    spacing: quadratic    # linear spacing gives FID 18.77 instead of the paper's 13.36
    network:              # used only by `model: train`
      channels: [128, 256, 256, 256]
  celeba:
    images: null          # null downloads them; or the official zip, or torchvision's or Kaggle's copy
    reference: null
    model: train
    spacing: linear
    network:
      channels: [128, 256, 256, 256, 512]

grid:
  eta: [0.0, 0.2, 0.5, 1.0, hat]    # 0 is DDIM, 1 is DDPM, hat is the paper's σ̂ row
  steps: [10, 20, 50, 100, 1000]    # S, the number of sampling steps
  samplers: []            # additional rows: DPM-Solver++, UniPC, module:function, or {sampler, label, kwargs}
  cells: null             # a list such as [{eta: 0, steps: 10}] replaces eta and steps

sampling:
  n: 50000                # samples per cell; fewer inflate FID and cannot pass
  seeds: 1                # seeds per cell: seed, seed + 1, …, all with the same model
  screen: false           # true samples in screening rounds, and stops a clearly failing cell
  batch_size: null        # null chooses it for the device; it affects samples only by rounding
  workers: null           # parallel jobs; null is one per GPU, 8 on a cluster, and otherwise 1
  precision: auto         # on CUDA, the fastest accurate one of float16, tf32 and float32
  backend: auto           # on CUDA, the fastest accurate one of triton, compiled and eager

scoring:
  metric: inception       # inception gives FID; pixels gives a Fréchet distance without a network
  inception_weights: null # null downloads torch-fidelity's release; or a file
  precision: auto         # on CUDA, the fastest Inception precision with an FID error under 0.02
  tolerance: null         # null is 5% of the paper's FID, or 10% for a retrained model
  kid: false              # true adds KID; the reference must then be images
  inception_score: false  # true adds the Inception Score
  precision_recall: false # true adds precision and recall; the reference must then be images

# Table 2: the reconstruction error after encoding and decoding.
table2:
  n: 0                    # the image count; 0 omits this table, and the paper uses 10000
  steps: [10, 20, 50, 100, 200, 500, 1000]
  dataset: null           # null uses the run's first data set
  images: null            # null uses CIFAR-10's test set, or another data set's training images

# DDPM's recipe, which produced the paper's CIFAR10 checkpoint.
training:
  steps: 800000           # CIFAR10's count; the paper gives none for CelebA
  batch_size: 128         # summed over GPUs and accumulation steps
  learning_rate: 0.0002
  warmup_steps: null      # null is 5000, or 200 with init_from
  gradient_clip: 1.0
  dropout: 0.1
  flips: true
  stratified_timesteps: false
  ema_decay: 0.9999
  precision: auto         # auto is mixed precision if the hardware supports it
  # These settings control execution and are not part of the recipe.
  processes: null         # null is one per GPU
  accumulation: 1         # raise it if a batch does not fit in memory
  checkpoint_minutes: 5
  preview_every: 10000    # optimizer steps between preview grids of samples
  fid_every: null         # optimizer steps between FID estimates of the EMA; null is never
  fid_samples: 2000       # samples per estimate
  fid_steps: 20           # DDIM steps per sample
