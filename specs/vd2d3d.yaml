# VD2D3D, the recursive 2D-3D boundary detector of Lee, Zlateski, Vishwanathan and Seung (NIPS 2015).
# It reads the image and a first boundary map, and sees 5 x 85 x 85 voxels of each.
# Its 2D layers are named as in `vd2d`, so they can start from that model:
#   volnet infer runs/vd2d em.h5:/raw first.h5
#   volnet train vd2d3d --raw input=em.h5:/raw --raw boundary=first.h5@c=1 --labels em.h5:/labels \
#       --set train.start_from=runs/vd2d
volnet: 1
network:
  nodes:
    input: {channels: 1}
    boundary: {channels: 1}
    a1: &a {channels: 24, activation: relu}
    a2: *a
    map1: *a
    map2: *a
    a3: *a
    a_max: {}
    b1: &b {channels: 36, activation: relu}
    b2: *b
    b_max: {}
    c1: &c {channels: 48, activation: relu}
    c2: *c
    c_max: {}
    deep1: &deep {channels: 60, activation: relu}
    deep2: *deep
    deep3: {channels: 100, activation: relu}
    thinned: {}
    output: {channels: 2, activation: softmax}
  edges:
    conv_a1: &conv {type: conv, from: input, to: a1, size: [1, 3, 3]}
    conv_a2: {<<: *conv, from: a1, to: a2}
    conv_a3: {<<: *conv, from: a2, to: a3, size: [1, 2, 2]}
    conv_map1: {<<: *conv, from: boundary, to: map1}
    conv_map2: {<<: *conv, from: map1, to: map2}
    conv_map3: {<<: *conv, from: map2, to: a3, size: [1, 2, 2]}
    max_a: &max {type: max_filter, from: a3, to: a_max, size: [1, 2, 2], dilate_after: [1, 2, 2]}
    conv_b1: {<<: *conv, from: a_max, to: b1}
    conv_b2: {<<: *conv, from: b1, to: b2}
    max_b: {<<: *max, from: b2, to: b_max}
    conv_c1: {<<: *conv, from: b_max, to: c1}
    conv_c2: {<<: *conv, from: c1, to: c2}
    max_c: {<<: *max, from: c2, to: c_max, size: 2}
    conv_deep1: &conv3d {type: conv, from: c_max, to: deep1, size: [2, 3, 3]}
    conv_deep2: {<<: *conv3d, from: deep1, to: deep2}
    conv_deep3: {<<: *conv3d, from: deep2, to: deep3}
    drop: {type: dropout, from: deep3, to: thinned, rate: 0.5}
    head: {type: conv, from: thinned, to: output, size: 1, init: xavier}
data:
  normalize: section
  normalize_inputs: {boundary: {range: [0, 1]}}
target: {type: boundary, offsets: [[0, -1, 0], [0, 0, -1]]}
train:
  patch: [1, 100, 100]
  optimizer: {rate: 0.0005}  # below the default, since the net has no batch norm
