# The `rsunet` on CREMI's three padded volumes. data/cremi.yaml says where to get them, and whom to credit.
# In the folder that holds them:  volnet train cremi
volnet: 1
network: rsunet
data:
  train:  # the files state their voxel size, and where the labels lie in the image
    - raw: sample_A_padded_20160501.hdf:/volumes/raw
      labels: sample_A_padded_20160501.hdf:/volumes/labels/neuron_ids
    - raw: sample_B_padded_20160501.hdf:/volumes/raw
      labels: sample_B_padded_20160501.hdf:/volumes/labels/neuron_ids
    - raw: sample_C_padded_20160501.hdf:/volumes/raw
      labels: sample_C_padded_20160501.hdf:/volumes/labels/neuron_ids
  normalize: section
target:
  type: affinities
  offsets: [[-1, 0, 0], [0, -1, 0], [0, 0, -1], [-2, 0, 0], [0, -9, 0], [0, 0, -9]]
train:
  minutes: 240
  patch: [16, 128, 128]
  optimizer: muon
  augment: {rotate: 0.5, elastic: 0.5, misalign: 0.2, missing: 0.1, blur: 0.1}
