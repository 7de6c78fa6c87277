volnet: 1
network:
  nodes:
    input: {channels: 1}
    hidden: {channels: 3, norm: batch, activation: relu}
    pooled: {}
    output: {activation: sigmoid}
  edges:
    conv1: {type: conv, from: input, to: hidden, size: [1, 3, 3], flip: true}
    pool1: {type: max_filter, from: hidden, to: pooled, size: [1, 2, 2], dilate_after: [1, 2, 2]}
    conv2: {type: conv, from: pooled, to: output, size: [3, 2, 2]}
data:
  train: [{raw: raw.npy, labels: labels.npy}]
  holdout: 0.3
target:
  type: affinities
  offsets: [[-1, 0, 0], [0, -1, 0], [0, 0, -1], [0, 0, -3]]
train: {steps: 6, patch: [4, 8, 8], schedule: {warmup: 2}, optimizer: {rate: 0.03}}
