"""HTML and SVG built so that every plain string is escaped: only `tag` makes markup."""

import re
from collections.abc import Iterable
from html import escape

# Not allowed in HTML, or not in UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


class Markup(str):
    """Text that is already escaped."""


Content = str | Iterable["Content"] | None


def tag(element: str, *children: Content, **attributes: str | float | None) -> Markup:
    """`class_` is spelt class, and `text_anchor` text-anchor."""
    spelt = "".join(_attribute(name, value) for name, value in attributes.items() if value is not None)
    return Markup(f"<{element}{spelt}>{_render(children)}</{element}>")


def _attribute(name: str, value: str | float) -> str:
    name = name.rstrip("_").replace("_", "-")
    text = _escape(value) if isinstance(value, str) else f"{round(value, 1):g}"
    return f' {name}="{text}"'


def _render(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return _escape(content)
    return "".join(map(_render, content or ()))


def _escape(text: str) -> str:
    return escape(_UNPRINTABLE.sub("?", text))
