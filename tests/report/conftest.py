import io
import os
import shutil
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image

# Neuroglancer needs WebGL, which a machine without a GPU has only in software.
FLAGS = [
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE_MS = 180_000


@pytest.fixture(scope="package")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH, or $CHROMIUM")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield (started := driver.chromium.launch(executable_path=path, args=FLAGS, timeout=PATIENCE_MS))
        started.close()


@pytest.fixture
def visit(browser):
    """Open an address. The test fails if the page throws, breaks its policy or asks another host."""
    faults = []

    def open_page(address, width=1200, height=800):
        def check(request):
            if urlsplit(request.url).scheme not in ("data", "blob") and not request.url.startswith(home):
                faults.append(f"asked for {request.url}")

        home = address if address.startswith("file:") else address.split("/v/")[0] + "/"
        context.on("request", check)
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": height})
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.goto(address)
        return page

    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)
        yield open_page
    assert faults == []


@pytest.fixture(scope="session")
def pixels():
    """The `(y, x, 3)` bytes of a PNG, from its path or its content."""

    def read(png):
        return np.asarray(Image.open(io.BytesIO(png) if isinstance(png, bytes) else png).convert("RGB"))

    return read


@pytest.fixture(scope="session")
def hostile():
    """A name that would run, or break the page or the picture, if it were not kept as text."""
    return "<img src=x onerror=f()>&amp; $\\q$ 'é\""
