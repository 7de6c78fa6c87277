# A residual symmetric U-Net for serial sections of about 40 x 4 x 4 nm, after Lee, Zung, Li, Jain and
# Seung (2017), and smaller than theirs. It never pools in z, its finest level is 2D, and its skips are sums.
volnet: 1
network:
  unet:
    widths: [16, 32, 48, 64]
    kernels: [[1, 3, 3], 3, 3, 3]
    pool: [1, 2, 2]
    convs: 3
    residual: true
    padding: same
    activation: elu
data: {normalize: section}
target:
  type: affinities
  # The long edges teach the net about whole neurites.
  offsets: [[-1, 0, 0], [0, -1, 0], [0, 0, -1], [-2, 0, 0], [0, -9, 0], [0, 0, -9]]
train:
  patch: [16, 128, 128]
  augment: {misalign: 0.2, missing: 0.1, blur: 0.1}
