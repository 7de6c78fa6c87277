"""An empty field of view has no objects, and no image of a specimen is taken for one."""

import numpy as np
import pytest
from inference_samples import chain, conv, save_model, tissue

import volnet
from volnet.inference.empty import is_blank, is_noise
from volnet.volumes import ArrayVolume

NOISES = {
    "read noise": lambda random, shape: random.normal(100, 5, shape),
    "few photons": lambda random, shape: random.poisson(0.3, shape),
    "clipped": lambda random, shape: random.normal(0, 3, shape).clip(0).round(),
    "hot pixels and uneven light": lambda random, shape: (
        random.normal(100, 5, shape) + 4000 * (random.random(shape[1:]) < 1e-3) + np.linspace(0, 30, shape[2])
    ),
}


@pytest.mark.parametrize("shape", [(13, 50, 61), (1, 128, 100), (35, 33, 270)])
@pytest.mark.parametrize("kind", NOISES)
def test_noise_is_told_from_one_faint_object_in_a_corner(kind, shape):
    image = NOISES[kind](np.random.default_rng(0), shape).astype(float)
    assert is_noise(ArrayVolume(image))
    image[-7:, -12:-4, -12:-4] += 15
    assert not is_noise(ArrayVolume(image))


def test_crowded_tissue_a_second_channel_and_a_tiny_image_are_not_noise():
    random = np.random.default_rng(0)
    noise = random.normal(0, 60, (13, 50, 61))
    assert not is_noise(ArrayVolume(noise + tissue(noise.shape)))
    assert not is_noise(ArrayVolume(np.stack([noise, tissue(noise.shape)])))
    assert not is_noise(ArrayVolume(noise[:4, :9, :9]))


def test_one_voxel_is_enough_not_to_be_blank():
    image = np.ones((35, 3, 270))
    assert is_blank(ArrayVolume(image))
    image[-1, -1, -1] = 2
    assert not is_blank(ArrayVolume(image))


@pytest.mark.parametrize(
    "name", ["nuclei.h5:/plant_a", "nuclei.h5:/embryo_8", "nuclei.h5:/lightsheet", "mitochondria.h5:/train"]
)
def test_real_images_are_not_noise_even_under_much_of_it(shared, name):
    image = volnet.read_volume(f"{shared}/data/{name}/raw", region=":20,:100,:100")
    assert not is_noise(ArrayVolume(image + np.random.default_rng(0).normal(0, 3 * image.std(), image.shape)))


@pytest.mark.parametrize("options", [{}, {"block": 16}, {"voxel_size": 17}])
def test_a_model_of_objects_finds_none_in_noise_unless_it_is_told_to_look(tmp_path, options):
    stamp = {"layout": "objects", "threshold": 0.5, "background": 0.3}
    save_model(
        tmp_path / "model", chain(conv(), channels=2), outputs={"output": stamp}, voxel_size=(10, 10, 10)
    )
    np.save(tmp_path / "in.npy", np.random.default_rng(0).poisson(20, (8, 30, 31)))
    for defects, has_objects in [("auto", False), ("keep", True)]:
        output = tmp_path / f"{defects}.npy"
        volnet.predict(
            tmp_path / "model", tmp_path / "in.npy", output, engine="direct", defects=defects, **options
        )
        assert np.load(output).any() == has_objects
    volnet.infer(tmp_path / "model", tmp_path / "in.npy", tmp_path / "predicted.npy", engine="direct")
    assert not np.load(tmp_path / "predicted.npy").any()
