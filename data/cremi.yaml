version: 1
name: CREMI
about: Three training volumes, A, B and C, of the adult Drosophila brain, imaged by serial-section TEM.
source: https://cremi.org/data
download: https://cremi.org/static/data/sample_A_padded_20160501.hdf
credit: The CREMI challenge, MICCAI 2016, and those whom cremi.org names for the images and labels.
terms: Not confirmed. Read the source before you publish with the data or pass them on.
voxel_size: [40, 4, 4]
shape: [125, 1250, 1250]
layout:
  A:
    raw: sample_A_padded_20160501.hdf:/volumes/raw
    labels: sample_A_padded_20160501.hdf:/volumes/labels/neuron_ids
    clefts: sample_A_padded_20160501.hdf:/volumes/labels/clefts
notes:
  - Samples B and C are named and laid out like A.
  - The shape is that of the labels. In the padded files the image is larger.
  - Each volume states its resolution, and padded labels their offset, in nm. volnet aligns them by these.
