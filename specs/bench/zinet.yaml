# For `volnet bench`: six layers of 7 x 7 x 7 kernels, with the widths of ZNN's zinet.
volnet: 1
network:
  nodes:
    input: {channels: 1}
    layer1: {channels: 16, activation: relu}
    layer2: {channels: 24, activation: relu}
    layer3: {channels: 32, activation: relu}
    layer4: {channels: 32, activation: relu}
    layer5: {channels: 32, activation: relu}
    layer6: {channels: 32, activation: relu}
    output: {channels: 1, activation: relu}
  edges:
    conv1: {type: conv, from: input, to: layer1, size: 7}
    conv2: {type: conv, from: layer1, to: layer2, size: 7}
    conv3: {type: conv, from: layer2, to: layer3, size: 7}
    conv4: {type: conv, from: layer3, to: layer4, size: 7}
    conv5: {type: conv, from: layer4, to: layer5, size: 7}
    conv6: {type: conv, from: layer5, to: layer6, size: 7}
    conv7: {type: conv, from: layer6, to: output, size: 1}
