"""HTML and SVG, built so that every string is text unless it was made here."""

import html
from collections.abc import Iterable

_VOID = {"img", "link", "meta"}


class Markup(str):
    """Finished HTML, which is not escaped again."""


Content = str | Iterable["Content"] | None


def join(*content: Content) -> Markup:
    return Markup("".join(map(_render, content)))


def _render(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else html.escape(content)
    return join(*content or ())


def tag(element: str, /, *content: Content, **attributes: str | float | None) -> Markup:
    """`class_` stands for `class`, and `stroke_width` for `stroke-width`. None is left out."""
    start = element
    for key, value in attributes.items():
        if value is not None:
            text = html.escape(value) if isinstance(value, str) else round(value, 1)
            start += f' {key.rstrip("_").replace("_", "-")}="{text}"'
    return Markup(f"<{start}>" if element in _VOID else f"<{start}>{join(*content)}</{element}>")
