# A 2D U-Net on ISBI 2012. data/isbi2012.yaml says where to get it, and whom to credit.
# In the folder that holds the download's TIFF files:  volnet train isbi2012
volnet: 1
network:
  unet:
    widths: [16, 32, 64, 96]
    kernel: [1, 3, 3]
    pool: [1, 2, 2]
    padding: same
    norm: none
    activation: {type: leaky_relu, args: [0.1]}
data:
  train:
    - {raw: train-volume.tif, labels: train-labels.tif, voxel_size: [50, 4, 4], zero: background}
  normalize: section
target:
  type: affinities
  # The labels mark membranes and have no ids, so they say nothing of edges along z, or of longer ones.
  offsets: [[0, -1, 0], [0, 0, -1]]
train:
  minutes: 15
  patch: [2, 128, 128]
  batch: 2
  optimizer: muon
  augment: {rotate: 0.5, elastic: 0.5}
