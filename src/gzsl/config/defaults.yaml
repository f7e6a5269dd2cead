# Every setting of the pipeline. Most projects change only data.path.
# `data/unset` is a placeholder file that stands for "no file", since DVC needs a path to watch.

seed: 0                     # of everything after the backbone

runtime:                    # how to run; only a change of precision reruns stages
  device: auto              # auto, cpu, mps, cuda or cuda:N
  precision: auto           # auto, int8, bf16 or fp32; auto is bf16 in hardware, or else int8 on x86
  workers: auto             # threads that decode images, in each process; auto is one a core
  cache: .cache/features    # folder that keeps features between runs; safe to delete
  cache_gb: 5               # its largest size; 0 turns it off
  processes: 1              # on each machine, for extraction and backbone training: one a GPU
  nodes: 1                  # machines, which share this folder
  launcher: ""              # runs a command once on each machine, as `srun` does
  rendezvous: auto          # host:port where the machines meet; auto is this one, port 29400

demo:
  images_per_class: 40      # of the built-in letters
  size: 96                  # their side in pixels

data:
  path: data/unset          # your dataset folder; unset runs on the built-in letters
  classes: data/unset       # a class table to use in place of the folder's
  features: data/unset      # ready-made features to use in place of images
  unlabelled: data/unset    # a folder of images without labels, to learn from too
  ignore: []                # columns of the class table that are not attributes
  columns: {}               # your own readings of columns: {rank: number}; also category, description, name, class
  text_model: auto          # sentence encoder for descriptions; auto: the language model, or else MiniLM
  seed: 0                   # of the built-in dataset and of the split
  unseen_fraction: 0.2      # classes drawn as unseen, if nothing else says which are
  test_fraction: 0.2        # seen images kept for testing, if there is no split.csv
  validation_fraction: 0.2  # seen classes, and images of the others, withheld from tuning

language:
  model: auto               # auto (SigLIP2, where classes have words), none, or an open_clip hub name or folder
  prompt: auto              # auto chooses by validation; or a sentence with {} for the name

backbone:
  name: vit_small_patch14_dinov2.lvd142m  # any timm model, or hf-hub:owner/name
  weights: data/unset       # a local .safetensors file to use in place of the download
  keep: data/unset          # a copy of an earlier models/highres to use in place of tuning again
  seed: 0                   # of tuning
  flip: false               # mirror training images: good for photographs, bad for writing
  zoom: 0.15                # largest share of a side that a training crop cuts away
  min_gain: 1.0             # points by which tuning, and its trial, must beat the pretrained weights

train_lowres:
  size: auto                # side in pixels; auto is half the high resolution
  epochs: 3                 # 0 passes the weights through
  images_per_class: 24      # drawn from each class in an epoch
  batch_size: 32            # images a step
  rate: 2.0e-4              # peak learning rate of the last block
  layer_decay: 0.8          # each block learns at this multiple of the next one's rate

finetune_highres:
  size: auto                # side in pixels, also for extraction; auto follows the images, up to 224
  epochs: 1                 # 0 passes the weights through
  images_per_class: 16      # drawn from each class in an epoch
  batch_size: 32            # images a step
  rate: 1.0e-4              # peak learning rate of the last block
  layer_decay: 0.8          # each block learns at this multiple of the next one's rate

hybrid:
  method: contrastive       # contrastive, basic, generation or embedding
  anchor: gaussian          # gaussian: networks correct the Gaussian model; none: as published
  adversary: logistic       # logistic, wasserstein, or none to leave the generator untrained
  terms: {}                 # your own losses and their weights: {name: 0.1} adds hybrid/terms/name.py
  generator: auto           # auto follows anchor; a name takes your own hybrid/generators/name.py
  folds: 5                  # most sets of held-out seen classes used for choices and calibration
  steps: 100                # generator and embedding updates
  critic_steps: 1           # critic updates for each of those
  batch_size: 128           # real features a step
  rate: 2.0e-4              # learning rate
  hidden: 256               # hidden units of the generator, the critic and the embedding
  embedding_size: 2048      # width of the learned space, with anchor none
  projection_size: 512      # width in which L_instance compares, with anchor none
  comparator_hidden: 32     # hidden units of the comparator
  penalty: 10.0             # weight of the Wasserstein gradient penalty
  margin: 1.0               # of L_real and L_synth
  temperature: 0.07         # of L_instance and L_class
  instance_weight: 1.0      # of L_instance
  class_weight: 1.0         # of L_class
  feedback: 0.01            # weight of the contrastive terms in the generator's loss

synthesize:
  per_class: 500            # synthetic features for each unseen class
  most: 100000              # over all classes; where that is too few, each class gets fewer
  spread: 2.0               # scatter of drawn class centres, in units of the predicted error

train_classifier:
  steps: 150                # updates of the final softmax
  batch_size: 512           # features a step
  rate: 4.0e-4              # learning rate
  temperature: 0.08         # of the softmax during training; calibration sets the final one
