# For `volnet bench`: a dilated 2D net with the layers of N4 (Ciresan et al. 2012).
volnet: 1
network:
  nodes:
    input: {channels: 1}
    layer1: {channels: 48, activation: relu}
    pooled1: {}
    layer2: {channels: 48, activation: relu}
    pooled2: {}
    layer3: {channels: 48, activation: relu}
    pooled3: {}
    layer4: {channels: 48, activation: relu}
    pooled4: {}
    layer5: {channels: 200, activation: relu}
    output: {channels: 2}
  edges:
    conv1: {type: conv, from: input, to: layer1, size: [1, 4, 4]}
    pool1: {type: max_filter, from: layer1, to: pooled1, size: [1, 2, 2], dilate_after: [1, 2, 2]}
    conv2: {type: conv, from: pooled1, to: layer2, size: [1, 5, 5]}
    pool2: {type: max_filter, from: layer2, to: pooled2, size: [1, 2, 2], dilate_after: [1, 2, 2]}
    conv3: {type: conv, from: pooled2, to: layer3, size: [1, 4, 4]}
    pool3: {type: max_filter, from: layer3, to: pooled3, size: [1, 2, 2], dilate_after: [1, 2, 2]}
    conv4: {type: conv, from: pooled3, to: layer4, size: [1, 4, 4]}
    pool4: {type: max_filter, from: layer4, to: pooled4, size: [1, 2, 2], dilate_after: [1, 2, 2]}
    conv5: {type: conv, from: pooled4, to: layer5, size: [1, 3, 3]}
    conv6: {type: conv, from: layer5, to: output, size: 1}
