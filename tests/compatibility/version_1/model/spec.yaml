volnet: 1
name: spec
network:
  nodes:
    input: {channels: 1}
    hidden: {channels: 3, norm: batch, activation: relu}
    pooled: {channels: 3}
    output: {channels: 4, activation: sigmoid}
  edges:
    conv1: {type: conv, from: input, to: hidden, size: [1, 3, 3], flip: true}
    pool1: {type: max_filter, from: hidden, to: pooled, size: [1, 2, 2], dilate_after: [1, 2, 2]}
    conv2: {type: conv, from: pooled, to: output, size: [3, 2, 2]}
data:
  train:
  - raw: /elsewhere/raw.npy
    labels: /elsewhere/labels.npy
    ignore_ids: []
  validation: []
  holdout: 0.3
  normalize:
    method: volume
  normalize_inputs: {}
target:
  type: affinities
  offsets: [[-1, 0, 0], [0, -1, 0], [0, 0, -1], [0, 0, -3]]
  grow: [0, 0, 0]
  classes: []
  weight: 1.0
  outputs: {}
train:
  steps: 6
  seed: 0
  patch: [4, 8, 8]
  batch: 1
  balance: patch
  margin: 0.2
  zalis:
    start: 0
    constrained: true
    norm: mean
    loss: bce
  optimizer:
    rate: 0.03
    type: adamw
    layers: {}
  schedule:
    decay: linear
    warmup: 2
    factor: 0.997
    every: 100
  clip: 1.0
  average: 0.99
  augment:
    flip: true
    transpose: true
    rotate: 0.0
    elastic: 0.0
    intensity: 0.1
    noise: 0.0
    misalign: 0.0
    missing: 0.0
    blur: 0.0
  exchange:
    type: allreduce
    every: 8
