# VD2D, the "very deep" 2D boundary detector of Lee, Zlateski, Vishwanathan and Seung (NIPS 2015).
# It sees 109 x 109 pixels. Channel 0 of the output is interior, and channel 1 boundary.
# Its boundary map is the second input of `vd2d3d`.
volnet: 1
network:
  nodes:
    input: {channels: 1}
    a1: &a {channels: 24, activation: relu}
    a2: *a
    a3: *a
    a_max: {}
    b1: &b {channels: 36, activation: relu}
    b2: *b
    b_max: {}
    c1: &c {channels: 48, activation: relu}
    c2: *c
    c_max: {}
    d1: &d {channels: 60, activation: relu}
    d2: *d
    d_max: {}
    hidden: {channels: 200, activation: relu}
    thinned: {}
    output: {channels: 2, activation: softmax}
  edges:
    conv_a1: &conv {type: conv, from: input, to: a1, size: [1, 3, 3]}
    conv_a2: {<<: *conv, from: a1, to: a2}
    conv_a3: {<<: *conv, from: a2, to: a3, size: [1, 2, 2]}
    max_a: &max {type: max_filter, from: a3, to: a_max, size: [1, 2, 2], dilate_after: [1, 2, 2]}
    conv_b1: {<<: *conv, from: a_max, to: b1}
    conv_b2: {<<: *conv, from: b1, to: b2}
    max_b: {<<: *max, from: b2, to: b_max}
    conv_c1: {<<: *conv, from: b_max, to: c1}
    conv_c2: {<<: *conv, from: c1, to: c2}
    max_c: {<<: *max, from: c2, to: c_max}
    conv_d1: {<<: *conv, from: c_max, to: d1}
    conv_d2: {<<: *conv, from: d1, to: d2}
    max_d: {<<: *max, from: d2, to: d_max}
    conv_hidden: {<<: *conv, from: d_max, to: hidden}
    drop: {type: dropout, from: hidden, to: thinned, rate: 0.5}
    head: {type: conv, from: thinned, to: output, size: 1, init: xavier}
data: {normalize: section}
target: {type: boundary, offsets: [[0, -1, 0], [0, 0, -1]]}
train:
  patch: [1, 150, 150]
  optimizer: {rate: 0.0005}  # below the default, since the net has no batch norm
