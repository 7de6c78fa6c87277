"""The time from a key on the proofreading page to its result, in Chromium.

    python benchmarks/proofreading_page.py FOLDER RAW

FOLDER is the project of proofreading_speed.py, and RAW the image of its affinities. The voxels of each copy
along z are read from those of the first.

It answers from the truth, with a pause to look, and undoes each answer at the end. The clock
stops when the panel has the result and the next question, and again when that question's three sections
have arrived. Drawing them is left out, since a machine without a GPU does it in software.
"""

import argparse
import functools
import shutil
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from volnet.geometry import Box
from volnet.proofreading.page import serving, voxels
from volnet.proofreading.project import Project
from volnet.volumes import View, Volume, align, open_volume

READY = "document.body.dataset.loaded && !document.querySelector(':disabled') && frames[0].viewer.isReady()"
NO_DRAWING = """() => {
    const { display } = frames[0].viewer;
    for (const panel of display.panels) panel.draw = () => panel.sliceView?.updateVisibleLayers.flush();
}"""
TIMED = """async (key) => {
    const changed = (target, options) => new Promise((resolve) =>
        new MutationObserver(() => resolve(performance.now() - start)).observe(target, options));
    const times = [
        changed(document.querySelector("#result"), { childList: true }),
        changed(document.body, { attributeFilter: ["data-loaded"] }),
    ];
    const start = performance.now();
    document.body.dispatchEvent(new KeyboardEvent("keydown", { key }));
    return Promise.all(times);
}"""


def repeated(project: Project, raw: str) -> dict[str, Volume]:
    """The fragments and the image, by the names under which the page opens them."""
    small = Project(project.folder / "small")
    fragments, depth, count = open_volume(small.fragments), small.record.shape[0], len(small.sizes) - 1
    info, image = fragments.info.replace(shape=project.record.shape), align(fragments, open_volume(raw))[0]

    def read(volume: Volume, step: int, box: Box) -> np.ndarray:
        parts = []
        for copy in range(box.start[0] // depth, (box.stop[0] - 1) // depth + 1):
            values = volume.read(box.shift((-copy * depth, 0, 0)).intersect(volume.info.box))
            parts.append(values + (values > 0).astype(values.dtype) * (copy * step))
        return np.concatenate(parts)

    project.raw = raw
    return {
        project.fragments: View(fragments, info, functools.partial(read, fragments, count)),
        raw: View(image, info.replace(dtype=image.info.dtype), functools.partial(read, image, 0)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("raw")
    parser.add_argument("--answers", type=int, default=20)
    parser.add_argument("--pause", type=float, default=2, help="seconds before each answer")
    arguments = parser.parse_args()
    project, times = Project(arguments.folder), []
    volumes = repeated(project, arguments.raw)
    voxels.open_volume = lambda name, *_: volumes[name]
    before, true_ids = len(project.answers), np.load(arguments.folder / "true_ids.npy")
    flags = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader", "--disable-background-networking"]
    try:
        with serving(project) as address, sync_playwright() as driver:
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
            page = browser.new_page(viewport={"width": 1400, "height": 900})
            page.goto(address)
            page.wait_for_function("document.body.dataset.loaded", polling=100)
            page.evaluate(NO_DRAWING)
            page.wait_for_function(READY, polling=200, timeout=120_000)
            for _ in range(arguments.answers):
                page.wait_for_timeout(arguments.pause * 1000)
                a, b, *_ = project.questions()[0]
                times.append(page.evaluate(TIMED, "s" if true_ids[a] == true_ids[b] else "d"))
    finally:
        while len(project.answers) > before:
            project.undo()
    print(f"{len(project.sizes) - 1} fragments, {len(times)} answers")
    for name, column in zip(("result and next question", "its sections"), np.transpose(times), strict=True):
        print(f"{name}: median {np.median(column):.0f} ms, longest {column.max():.0f} ms")


if __name__ == "__main__":
    main()
