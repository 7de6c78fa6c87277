"""Proofreading projects for tests."""

import numpy as np
from scipy import ndimage

import volnet
from volnet.proofreading.project import Project
from volnet.synthetic import generate_tissue


def noisy_affinities(shape=(14, 40, 52), seed=0):
    """Bytes whose segmentation has both splits and mergers, and their true labels."""
    _, truth = generate_tissue(shape, seed)
    clean = volnet.affinities_from_labels(ndimage.grey_dilation(truth, 3) * (truth == 0) + truth)
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    values = 0.12 + 0.5 * ndimage.uniform_filter(clean, (1, 2, 2, 2)) ** 3 + 0.22 * noise / noise.std()
    return np.rint(255 * values.clip(0.01, 1)).astype(np.uint8), truth


def drawn_project(folder, picture, strengths, **options):
    """One section of fragments, with the affinities between those pairs, 0.1 between others and 1 within."""
    fragments = np.kron(np.array(picture, np.uint32), np.ones((1, 2, 3), np.uint32))
    affinities = np.ones((3, *fragments.shape), np.float32)
    for axis in (1, 2):
        before = np.roll(fragments, 1, axis)
        affinities[axis][before != fragments] = 0.1
        for (a, b), strength in strengths.items():
            affinities[axis][((before == a) & (fragments == b)) | ((before == b) & (fragments == a))] = (
                strength
            )
    volnet.write_volume(folder / "a.h5", affinities)
    volnet.write_volume(folder / "f.h5", fragments)
    options |= {"fragments": folder / "f.h5", "layout": "volnet", "favour_small": 0}
    volnet.proofread(folder / "project", affinities=folder / "a.h5", list=0, **options)
    return Project(folder / "project")


def groups(project):
    """The segments, as sorted lists of fragments."""
    return sorted(np.flatnonzero(project.segments == each).tolist() for each in set(project.segments[1:]))
