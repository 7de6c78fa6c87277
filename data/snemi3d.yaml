version: 1
name: SNEMI3D
about: Mouse cortex, imaged by serial-section SEM, from the ISBI 2013 challenge.
source: https://snemi3d.grand-challenge.org/
download: https://zenodo.org/record/7142003
credit: >-
  Imaged in the Lichtman Lab, Harvard University, by Daniel R. Berger, Richard Schalek, Narayanan Kasthuri,
  Juan-Carlos Tapia, Kenneth Hayworth and Jeff W. Lichtman, and labelled by Daniel R. Berger.
  Kasthuri et al. 2015, Cell.
terms: Not confirmed. Read the download's record before you publish with the data or pass them on.
voxel_size: [30, 6, 6]
shape: [100, 1024, 1024]
layout:
  training:
    raw: train-input.tif
    labels: train-labels.tif
