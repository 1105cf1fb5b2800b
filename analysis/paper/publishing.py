"""Writes a chart as a PNG, or a table as Markdown, with its numbers as JSON beside it."""

import io
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from textwrap import fill

from extractlab.analysis.distillation.tables import ResultTable
from extractlab.storage import write_atomic, write_record
from paper.charts import TableOrChart
from paper.drawing import draw

NUMBERS_FORMAT = 1
SUFFIXES = (".png", ".md", ".json")
_HEADING_WIDTH = 130  # characters that fit across a figure


def publish(content: TableOrChart, stem: Path, origin: str, source: Mapping[str, object]) -> Path:
    """Write `content` under `stem`.

    `origin` is shown on it, and `source` goes into the JSON. Returns the file to look at.
    """
    write_record(
        stem.with_suffix(".json"), NUMBERS_FORMAT, {"source": source, **asdict(content, dict_factory=_stored)}
    )
    if table := content if isinstance(content, ResultTable) else content.table:
        write_atomic(stem.with_suffix(".md"), _markdown(table, origin).encode(errors="replace"))
    if isinstance(content, ResultTable):
        return stem.with_suffix(".md")
    heading = "\n".join(
        fill(each, _HEADING_WIDTH) for each in (f"{content.title}. {origin}", content.caption)
    )
    image = io.BytesIO()
    draw(content, heading).savefig(image, format="png", dpi=150)
    write_atomic(stem.with_suffix(".png"), image.getvalue())
    return stem.with_suffix(".png")


def _stored(fields: list[tuple[str, object]]) -> dict[str, object]:
    """The fields under their keys in the JSON."""
    return {"marks" if name == "annotations" else name: value for name, value in fields}


def _markdown(table: ResultTable, origin: str) -> str:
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
    """The text, escaped so that a user's name for a sweep cannot become a link, a tag or a formula."""
    return re.sub(r"([\\`*_\[<>|$&~])", r"\\\1", " ".join(text.split()))
