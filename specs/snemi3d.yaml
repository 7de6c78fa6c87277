# The `rsunet` on SNEMI3D. data/snemi3d.yaml says where to get it, and whom to credit.
# In the folder that holds the download's TIFF files:  volnet train snemi3d
volnet: 1
network: rsunet
data:
  train:
    - {raw: train-input.tif, labels: train-labels.tif, voxel_size: [30, 6, 6], zero: background}
  normalize: section
target:
  type: affinities
  offsets: [[-1, 0, 0], [0, -1, 0], [0, 0, -1], [-2, 0, 0], [0, -5, 0], [0, 0, -5]]
train:
  minutes: 240
  patch: [16, 128, 128]
  optimizer: muon
  augment: {rotate: 0.5, elastic: 0.5, misalign: 0.2, missing: 0.1, blur: 0.1}
