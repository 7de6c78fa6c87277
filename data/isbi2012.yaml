version: 1
name: ISBI 2012
about: The ventral nerve cord of a first-instar Drosophila larva, imaged by serial-section TEM.
source: https://imagej.net/events/isbi-2012-segmentation-challenge
download: https://downloads.imagej.net/ISBI-2012-challenge.zip
credit: Cardona et al. 2010, doi 10.1371/journal.pbio.1000502.
terms: Non-commercial use.
voxel_size: [50, 4, 4]
shape: [30, 512, 512]
layout:
  training:
    raw: train-volume.tif
    labels: train-labels.tif
notes:
  - The labels are a binary map and not ids. White is inside an object, and black is mostly membrane.
  - Ids made from that map hold within one section, so only y and x affinities mean anything.
