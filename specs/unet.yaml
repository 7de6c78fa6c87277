# A small U-Net for isotropic data of about 10 nm, sized to train in 10 to 15 minutes on two cores.
#   volnet train unet --raw em.h5:/raw --labels em.h5:/labels --minutes 15
# For thick sections, `volnet init` plans a net from the data.
volnet: 1
network:
  unet:
    widths: [16, 32, 64]
    padding: same  # every voxel of a small patch gets a loss; inference still reads the whole context
    skip: sum
    norm: none  # with two small patches a step, batch norm was slower and no better
    activation: {type: leaky_relu, args: [0.1]}  # without a norm, plain ReLUs of the lower levels die
target:
  type: affinities
  offsets: [[-1, 0, 0], [0, -1, 0], [0, 0, -1], [-3, 0, 0], [0, -3, 0], [0, 0, -3]]
train:
  patch: 40
  batch: 2
  optimizer: muon
  augment: {rotate: 0.5, elastic: 0.5}
