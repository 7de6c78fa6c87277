"""The parts of a page. A page is one file with no script, and its policy forbids it to load anything."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from volnet import __version__
from volnet.files.output_file import OutputFile
from volnet.metrics.titles import format_score
from volnet.report.colours import Panel
from volnet.report.files import MARK, drawable, save
from volnet.report.markup import Content, Markup, tag

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark;
  --ink: #1c2430; --soft: #5b6675; --line: #dde2e8; --card: #f4f6f9; --paper: #fff }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e6eaf0; --soft: #9aa6b5; --line: #333c48; --card: #1d242e; --paper: #12171e }
}
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1140px;
  margin: 0 auto; padding: 24px 20px; overflow-wrap: anywhere }
h1 { font-size: 24px; line-height: 1.25; margin: 0 0 4px }
h2 { font-size: 18px; margin: 32px 0 4px; padding-top: 16px; border-top: 1px solid var(--line) }
h3 { font-size: 15px; margin: 18px 0 2px }
p, footer, dt, small, th { color: var(--soft) }
p { margin: 0 0 12px }
footer { margin-top: 32px; font-size: 13px }
dl { display: grid; grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)); gap: 10px; margin: 16px 0 }
dl div { background: var(--card); border-radius: 6px; padding: 10px 14px }
dt, small, figcaption { font-size: 13px }
dd { margin: 0; font-size: 22px; font-weight: 600 }
dd small { display: block; font-weight: 400 }
figure { margin: 0; min-width: 0 }
.panels { display: grid; grid-template-columns: repeat(auto-fit, minmax(160px, 1fr)); gap: 10px }
.panels figure { max-width: 360px }
img { display: block; width: 100%; image-rendering: pixelated; border-radius: 3px }
.charts { display: grid; gap: 8px 32px;
  grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)) }
.key { margin-right: 14px; white-space: nowrap; font-size: 13px }
.key i { display: inline-block; width: 10px; height: 10px; border-radius: 2px; margin-right: 5px }
svg { display: block; font-size: 12px; fill: var(--soft) }
svg .rule { stroke: var(--line) }
svg .wire { stroke: var(--soft); fill: none }
svg .box { fill: var(--card); stroke: var(--soft) }
svg .name { fill: var(--ink); font-family: ui-monospace, monospace; white-space: pre }
.wide { overflow-x: auto }
table { border-collapse: collapse; margin: 8px 0; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: 3px 12px; text-align: right; border-bottom: 1px solid var(--line); overflow-wrap: normal }
th { font-weight: 500 }
th:first-child, td:first-child, .prose td, .prose th { text-align: left }
.prose td { overflow-wrap: anywhere }
.prose td:first-child { white-space: nowrap }
tr.best { background: var(--card); font-weight: 600 }
summary { cursor: pointer; color: var(--soft); margin-top: 8px }
"""


def write_page(
    path: OutputFile | Path, title: str, *content: Content, reload_seconds: int | None = None
) -> None:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="generator", content=MARK),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="refresh", content=reload_seconds) if reload_seconds else None,
        tag("link", rel="icon", href="data:,"),
        tag("title", title),
        tag("style", Markup(_STYLE)),
    )
    body = tag("body", tag("h1", title), content, tag("footer", f"volnet {__version__}"))
    save(path, drawable(f"<!doctype html>\n{tag('html', head, body, lang='en')}\n").encode())


def section(name: str, title: str, about: str | None, *content: Content) -> Markup:
    return tag("section", tag("h2", title), tag("p", about) if about else None, content, id=name)


def headlines(figures: Mapping[str, tuple[str, str]]) -> Markup:
    """The main figures in large type: by name, the value and a remark."""
    cards = (
        tag("div", tag("dt", name), tag("dd", value, tag("small", remark)))
        for name, (value, remark) in figures.items()
    )
    return tag("dl", cards)


def table(
    header: Sequence[str], rows: Iterable[Sequence[str]], *, best: int | None = None, prose: bool = False
) -> Markup:
    """Numbers stand to the right, unless it is `prose`. The row with the index `best` stands out."""
    lines = (
        tag("tr", (tag("td", cell) for cell in row), class_="best" if index == best else None)
        for index, row in enumerate(rows)
    )
    top = tag("tr", (tag("th", name) for name in header)) if header else None
    return tag("div", tag("table", top, lines, class_="prose" if prose else None), class_="wide")


def key(colour: str, name: str) -> Markup:
    """An entry of a legend."""
    return tag("span", tag("i", style=f"background: {colour}"), name, class_="key")


def panel_row(panels: Iterable[Panel]) -> Markup:
    return tag("div", map(_figure, panels), class_="panels")


def _figure(panel: Panel) -> Markup:
    Image.fromarray(np.rint(255 * panel.pixels).astype(np.uint8)).save(png := io.BytesIO(), "PNG")
    height, width = panel.pixels.shape[:2]
    image = tag(
        "img",
        src="data:image/png;base64," + base64.b64encode(png.getvalue()).decode(),
        alt=panel.title,
        style=f"aspect-ratio: {width} / {height * panel.aspect:g}",
    )
    return tag("figure", tag("figcaption", panel.title), image)


def number(value: float | None) -> str:
    """A count in full, or a score with enough digits to compare."""
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else format_score(value)
