"""Fills in the pages' templates. A page has no script, fetches nothing and escapes all text."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from paddle_post.report.episodes import call_pieces, pieces, tool_pieces
from paddle_post.report.samples import shortened


def render(template: str, filters: Mapping[str, Callable[..., Any]], shared: Mapping[str, Any], **values: Any) -> str:
    """Imported macros see only the `shared` values."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"short": shortened, "pieces": pieces, "calls": call_pieces, "tools": tool_pieces, **filters}
    environment.globals |= shared
    return environment.get_template(template).render(**values)
