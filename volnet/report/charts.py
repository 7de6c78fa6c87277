"""Line charts as SVG. A training run redraws its charts at every save, for which matplotlib is too slow."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from volnet.report.markup import Markup, tag
from volnet.report.page import PALETTE, key

Curve = tuple[Sequence[float] | np.ndarray, Sequence[float] | np.ndarray]

_WIDTH, _HEIGHT = 540, 240
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, _WIDTH - 22, 10, _HEIGHT - 38
_MOST_DOTS = 40


def ticks(low: float, high: float, *, whole: bool = False) -> np.ndarray:
    """Up to about six round numbers, from at most `low` to at least `high`."""
    span = high - low or abs(high) or 1
    power = 10.0 ** math.floor(math.log10(span / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if 5.001 * power * factor >= span)
    step = max(step, 1) if whole else step
    first = math.floor(low / step + 1e-9)
    return np.arange(first, max(math.ceil(high / step - 1e-9), first + 1) + 1) * step


def _label(tick: float) -> str:
    return f"{tick:,.0f}" if abs(tick) >= 1000 else f"{tick:.4g}"


def chart(
    title: str, along: str, curves: Mapping[str, Curve], *, mark: tuple[float, str] | None = None
) -> Markup:
    """Curves of `(x, y)` by name, on axes that include 0. `mark` is an x to draw a line at, and its name."""
    xs, ys = (np.concatenate([[0], *(curve[axis] for curve in curves.values())]) for axis in (0, 1))
    across, up = ticks(xs.min(), xs.max(), whole=xs.max() > 1), ticks(ys.min(), ys.max())
    if across[-1] > xs.max() > 1:  # steps end where the run does
        across, right = across[:-1], xs.max()
    else:
        right = across[-1]

    def place(x: Sequence[float] | np.ndarray, y: Sequence[float] | np.ndarray) -> list[list[float]]:
        page_x = np.interp(x, (across[0], right), (_LEFT, _RIGHT))
        return np.stack([page_x, np.interp(y, up[[0, -1]], (_BOTTOM, _TOP))], axis=1).round(1).tolist()

    parts = [tag("text", along, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 4, text_anchor="middle")]
    for tick, (_, y) in zip(up, place(up, up), strict=True):
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, class_="rule"))
        parts.append(tag("text", _label(tick), x=_LEFT - 6, y=y + 4, text_anchor="end"))
    for tick, (x, _) in zip(across, place(across, across), strict=True):
        parts.append(tag("text", _label(tick), x=x, y=_BOTTOM + 17, text_anchor="middle"))
    if mark:
        [(x, _)] = place([mark[0]], [0])
        parts.append(tag("line", x1=x, x2=x, y1=_TOP, y2=_BOTTOM, class_="wire", stroke_dasharray="3 3"))
        side = -1 if x > _WIDTH / 2 else 1
        parts.append(
            tag("text", mark[1], x=x + 5 * side, y=_TOP + 13, text_anchor="end" if side < 0 else None)
        )

    colours = dict(zip(curves, itertools.cycle(PALETTE), strict=False))
    for name, curve in curves.items():
        points = place(*curve)
        path = " ".join(f"{x},{y}" for x, y in points)
        parts.append(tag("polyline", points=path, fill="none", stroke=colours[name], stroke_width=1.8))
        if len(points) <= _MOST_DOTS:
            for (x, y), at, value in zip(points, *curve, strict=True):
                hint = tag("title", f"{name}: {value:.4g} at {_label(at)}")
                parts.append(tag("circle", hint, cx=x, cy=y, r=3, fill=colours[name]))
    legend = (key(colour, name) for name, colour in colours.items())
    drawing = tag("svg", parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", tag("h3", title), legend), drawing)


def chart_row(*charts: Markup | None) -> Markup:
    return tag("div", charts, class_="charts")
