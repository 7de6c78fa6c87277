# N4, the 2D boundary detector of Ciresan, Giusti, Gambardella and Schmidhuber (NIPS 2012).
# Max filters with `dilate_after` stand in for its pooling, so one pass labels every pixel.
# It sees 95 x 95 pixels. Channel 0 of the output is interior, and channel 1 boundary.
volnet: 1
network:
  nodes:
    input: {channels: 1}
    a: &maps {channels: 48, activation: relu}
    a_max: {}
    b: *maps
    b_max: {}
    c: *maps
    c_max: {}
    d: *maps
    d_max: {}
    hidden: {channels: 200, activation: relu}
    output: {channels: 2, activation: softmax}
  edges:
    conv_a: {type: conv, from: input, to: a, size: [1, 4, 4]}
    max_a: &max {type: max_filter, from: a, to: a_max, size: [1, 2, 2], dilate_after: [1, 2, 2]}
    conv_b: {type: conv, from: a_max, to: b, size: [1, 5, 5]}
    max_b: {<<: *max, from: b, to: b_max}
    conv_c: {type: conv, from: b_max, to: c, size: [1, 4, 4]}
    max_c: {<<: *max, from: c, to: c_max}
    conv_d: {type: conv, from: c_max, to: d, size: [1, 4, 4]}
    max_d: {<<: *max, from: d, to: d_max}
    conv_hidden: {type: conv, from: d_max, to: hidden, size: [1, 3, 3]}
    head: {type: conv, from: hidden, to: output, size: 1, init: xavier}
data: {normalize: section}
target: {type: boundary, offsets: [[0, -1, 0], [0, 0, -1]]}
train:
  patch: [1, 100, 100]
  optimizer: {rate: 0.0005}  # below the default, since the net has no batch norm
