"""The time from a key on the proofreading page to its result, in Chromium.

    python benchmarks/proofreading_page.py PROJECT

It answers same and different in turn, with a pause to look, and undoes each answer at the end. The clock
stops when the panel has the result and the next question, and again when that question's three sections
have arrived. Drawing them is left out, since a machine without a GPU does it in software.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from volnet.proofreading.page import serving
from volnet.proofreading.project import Project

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("project", type=Path)
    parser.add_argument("--answers", type=int, default=20)
    parser.add_argument("--pause", type=float, default=2, help="seconds before each answer")
    arguments = parser.parse_args()
    project, times = Project(arguments.project), []
    before = len(project.answers)
    flags = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader", "--disable-background-networking"]
    try:
        with serving(project) as address, sync_playwright() as driver:
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
            page = browser.new_page(viewport={"width": 1400, "height": 900})
            page.goto(address)
            page.wait_for_function("document.body.dataset.loaded", polling=100)
            page.evaluate(NO_DRAWING)
            page.wait_for_function(READY, polling=200, timeout=120_000)
            for number in range(arguments.answers):
                page.wait_for_timeout(arguments.pause * 1000)
                times.append(page.evaluate(TIMED, "sd"[number % 2]))
    finally:
        while len(project.answers) > before:
            project.undo()
    print(f"{len(project.sizes) - 1} fragments, {len(times)} answers")
    for name, column in zip(("result and next question", "its sections"), np.transpose(times), strict=True):
        print(f"{name}: median {np.median(column):.0f} ms, longest {column.max():.0f} ms")


if __name__ == "__main__":
    main()
