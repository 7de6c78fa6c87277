version: 1
name: FIB-25
about: Samples of the Drosophila medulla, imaged by FIB-SEM.
source: https://github.com/janelia-flyem/neuroproof_examples
credit: Imaged and labelled by the FlyEM Project Team, HHMI Janelia.
terms: Creative Commons Attribution (CC BY).
voxel_size: [10, 10, 10]
layout:
  training:
    raw: training_sample2/grayscale_maps
    labels: training_sample2/groundtruth.h5:/stack
  validation:
    raw: validation_sample/grayscale_maps
    labels: validation_sample/groundtruth.h5:/stack
notes:
  - The images are folders of PNG slices, which state no voxel size.
  - The HDF5 files come gzipped. Unzip them first.
  - The spec trains on the validation sample, as google/ffn does, which leaves the other to test on.
  - The ids of the training sample are supervoxels, which have to be mapped to bodies before they are a truth.
