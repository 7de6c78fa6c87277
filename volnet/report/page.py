"""Pages, from the files in templates/. Every value that goes into one is text, unless it is `Markup`."""

import base64
import io
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup
from PIL import Image

from volnet import __version__
from volnet.files.output_file import OutputFile
from volnet.geometry import format_shape
from volnet.metrics import titles
from volnet.report.charts import plot, score_curves
from volnet.report.files import MARK, drawable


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
_TEMPLATES.globals.update(MARK=MARK, version=__version__, titles=titles)
_TEMPLATES.globals.update(plot=plot, score_curves=score_curves, zip=zip)


def render(template: str, **values: Any) -> Markup:
    return Markup(_TEMPLATES.get_template(template).render(values))


def write_page(target: OutputFile, template: str, **values: Any) -> None:
    target.save(drawable(render(template, **values)).encode())
