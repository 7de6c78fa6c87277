"""Pages and their charts, from templates/. Every value that goes into one is text, unless it is `Markup`."""

import base64
import io
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2
import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from volnet import __version__
from volnet.files.output_file import OutputFile
from volnet.geometry import format_shape
from volnet.metrics import titles
from volnet.metrics.options import USUAL_IOU
from volnet.report.files import MARK, drawable

Curve = tuple[Sequence[float] | np.ndarray, Sequence[float] | np.ndarray]

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_WIDTH, _HEIGHT, _CSS_DPI = 540, 240, 96
_MOST_DOTS, _MOST_BARS = 40, 50
# Text stays text, so it takes the page's colour, light or dark.
_STYLE: Any = [
    "default",
    {"svg.fonttype": "none", "font.size": 9, "xtick.bottom": False, "ytick.left": False},
]


def score_curves(rows: Sequence[Mapping[str, float]], along: str, scores: Iterable[str]) -> dict[str, Curve]:
    """The early rows of a resumed run may lack a score."""
    having = {key: [row for row in rows if key in row] for key in scores}
    return {
        titles.SCORE_TITLES[key]: ([row[along] for row in each], [row[key] for row in each])
        for key, each in having.items()
    }


@matplotlib.style.context(_STYLE)
def plot(along: str, curves: Mapping[str, Curve], mark: tuple[float, str] | None) -> dict[str, Any]:
    """Curves of `(x, y)` by name, on axes that include 0. `mark` is an x to draw a line at, and its name.

    The points of short curves come back as "dots", to which the page gives hints, as matplotlib cannot.
    """
    figure, axes = _chart(along)
    colours = dict(zip(curves, itertools.cycle(_PALETTE), strict=False))
    for name, curve in curves.items():
        axes.plot(*curve, color=colours[name], clip_on=False)
    axes.update_datalim([(0, 0)])
    axes.autoscale_view()
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=along == "step"))
    if mark:
        _mark(axes, *mark)
    svg, dots = _svg(figure), []
    for name, (xs, ys) in curves.items():
        for at, value in zip(xs, ys, strict=True) if len(xs) <= _MOST_DOTS else ():
            x, y = axes.transData.transform((at, value)).round(1)
            dots.append((x, _HEIGHT - y, colours[name], f"{name}: {value:.4g} at {at:,.10g}"))
    return {"svg": svg, "size": (_WIDTH, _HEIGHT), "colours": colours, "dots": dots}


@matplotlib.style.context(_STYLE)
def histogram(values: np.ndarray, along: str) -> dict[str, Any]:
    """Of finite values, with their median. The axis is logarithmic where they span more than 100 times."""
    figure, axes = _chart(along)
    low, high, count = values.min(), values.max(), int(np.clip(2 * np.sqrt(len(values)), 8, _MOST_BARS))
    is_wide = high > 100 * low > 0
    edges = np.geomspace(low, high, count + 1) if is_wide else np.histogram_bin_edges(values, count)
    axes.bar(
        edges[:-1], np.histogram(values, edges)[0], 0.9 * np.diff(edges), align="edge", color=_PALETTE[0]
    )
    axes.set(xscale="log" if is_wide else "linear", ylabel="objects")
    axes.minorticks_off()
    axes.xaxis.set_major_formatter("{x:g}")
    axes.locator_params("y", integer=True)
    _mark(axes, float(np.median(values)), "median")
    return {"svg": _svg(figure), "size": (_WIDTH, _HEIGHT)}


def _chart(along: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_WIDTH / _CSS_DPI, _HEIGHT / _CSS_DPI), dpi=_CSS_DPI, frameon=False)
    axes = figure.add_axes((0.1, 0.18, 0.86, 0.75), frameon=False, xlabel=along, xmargin=0)
    axes.locator_params("y", nbins=5)
    axes.grid(axis="y", color="grey", alpha=0.25)
    return figure, axes


def _mark(axes: Axes, x: float, name: str) -> None:
    axes.axvline(x, color="grey", linestyle="--", linewidth=0.8, clip_on=False)
    axes.text(x, 1.02, name, transform=axes.get_xaxis_transform(), ha="center")


def _svg(figure: Figure) -> Markup:
    figure.savefig(drawn := io.StringIO(), format="svg")
    return Markup("<svg" + drawn.getvalue().partition("<svg")[2])  # without the head of an XML file


def _png(pixels: np.ndarray) -> str:
    Image.fromarray(np.rint(255 * pixels).astype(np.uint8)).save(png := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def _number(value: float | None) -> str:
    return f"{value:,}" if isinstance(value, int) else titles.format_score(value)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("volnet.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_TEMPLATES.filters |= {"png": _png, "number": _number, "shape": format_shape}
_TEMPLATES.globals.update(MARK=MARK, USUAL_IOU=USUAL_IOU, version=__version__, titles=titles)
_TEMPLATES.globals.update(plot=plot, histogram=histogram, score_curves=score_curves, zip=zip)


def render(template: str, **values: Any) -> Markup:
    return Markup(_TEMPLATES.get_template(template).render(values))


def write_page(target: OutputFile, template: str, **values: Any) -> None:
    target.save(drawable(render(template, **values)).encode())
