"""The page of `measure --report`, in a browser."""

import base64

import numpy as np
from cell_samples import cells

import volnet


def test_the_outliers_are_pictured_whatever_their_shape_and_name(visit, pixels, hostile, tmp_path):
    labels = cells((12, 40, 50), 12)
    ring = np.zeros_like(labels)
    ring[[1, 10], 2:38, 2:48] = 77  # with nothing in its middle section
    for name, array in ((hostile, labels), ("b", ring)):
        volnet.write_volume(tmp_path / f"labels/{name}.tif", array, voxel_size=(20, 10, 10))
        volnet.write_volume(tmp_path / f"raw/{name}.tif", 50 + array.astype(np.uint8))
    names = tmp_path / "labels", tmp_path / "out.csv"
    volnet.measure(*names, raw=tmp_path / "raw/{name}.tif")
    volnet.measure(*names, raw=tmp_path / "raw/{name}.tif", report=tmp_path / "page.html")

    page = visit((tmp_path / "page.html").as_uri())
    assert page.locator("#distributions figure").count() == 5
    assert hostile in page.inner_text("body")
    largest = page.locator("h3:has-text('Largest') + div > div").first
    assert f"Object 77: {2 * 36 * 46 * 2e-6:.4g} µm³" in largest.inner_text()
    for picture in page.locator("#outliers img").all():
        red, _, blue = pixels(base64.b64decode(picture.get_attribute("src").split(",")[1])).astype(int).T
        assert ((red - blue > 40) & (blue < 70)).any()
