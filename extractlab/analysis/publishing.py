"""Writes an exhibit as a PNG or a Markdown table, with its numbers as JSON beside it."""

import io
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from textwrap import fill

from extractlab.analysis.drawing import draw
from extractlab.analysis.exhibits import Exhibit, Table
from extractlab.storage import write_atomic, write_record

EXHIBIT_FORMAT = 1
SUFFIXES = (".png", ".md", ".json")
_HEADING_WIDTH = 130  # characters that fit across a figure


def publish(exhibit: Exhibit, stem: Path, origin: str, source: Mapping[str, object]) -> Path:
    """`origin` is shown on the exhibit, and `source` goes into the JSON. Returns the file to look at."""
    write_record(stem.with_suffix(".json"), EXHIBIT_FORMAT, {"source": source, **asdict(exhibit)})
    if table := exhibit if isinstance(exhibit, Table) else exhibit.table:
        write_atomic(stem.with_suffix(".md"), _markdown(table, origin).encode(errors="replace"))
    if isinstance(exhibit, Table):
        return stem.with_suffix(".md")
    heading = "\n".join(
        fill(each, _HEADING_WIDTH) for each in (f"{exhibit.title}. {origin}", exhibit.caption)
    )
    image = io.BytesIO()
    draw(exhibit, heading).savefig(image, format="png", dpi=150)
    write_atomic(stem.with_suffix(".png"), image.getvalue())
    return stem.with_suffix(".png")


def _markdown(table: Table, origin: str) -> str:
    rows = [[column.title for column in table.columns], ["---"] * len(table.columns), *table.texts]
    paragraphs = (
        f"# {table.title}",
        _plain(origin),
        _plain(table.caption),
        "\n".join(f"| {' | '.join(map(_plain, row))} |" for row in rows),
        *(_plain(f"[{place}] No number: {reason}.") for place, reason in enumerate(table.reasons, 1)),
    )
    return "\n\n".join(paragraphs) + "\n"


def _plain(text: str) -> str:
    """Escaped, so that a user's name for a sweep cannot become a link, a tag or a formula."""
    return re.sub(r"([\\`*_\[<>|$&~])", r"\\\1", " ".join(text.split()))
