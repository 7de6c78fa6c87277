# The `unet` on FIB-25's largest sample. data/fib25.yaml says where to get it, and whom to credit.
# In the folder that holds validation_sample:  volnet train fib25
volnet: 1
network: unet
data:
  train:
    - raw: validation_sample/grayscale_maps
      labels: validation_sample/groundtruth.h5:/stack
      voxel_size: 10
target:
  type: affinities
  offsets: [[-1, 0, 0], [0, -1, 0], [0, 0, -1], [-3, 0, 0], [0, -3, 0], [0, 0, -3]]
train:
  minutes: 30
  patch: 40
  batch: 2
  optimizer: muon
  augment: {rotate: 0.5, elastic: 0.5}
