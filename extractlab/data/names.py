"""How names from a user's data are compared, and listed in a message."""

from collections.abc import Iterable, Sequence

from extractlab.rows.spellings import number_in, unique_places

LISTED, LONGEST_NAME = 20, 80  # names in a message, and characters of each


def folded(name: object) -> str:
    """Return a name without what people vary: letter case, and spaces, hyphens or underscores."""
    return " ".join(str(name).replace("_", " ").replace("-", " ").casefold().split())


def positions(wanted: Sequence[str], names: Sequence[object]) -> list[int | None]:
    """Return where each wanted name is in `names`: as spelled, or else its only other spelling."""
    exact = {str(name): place for place, name in enumerate(names)}
    loose = unique_places(map(_key, exact))
    places = list(exact.values())
    return [
        exact[text] if text in exact else None if (k := loose.get(_key(text))) is None else places[k]
        for text in wanted
    ]


def _key(text: str) -> object:
    """Return what all spellings of a name share. 1, 1.0 and True are one class."""
    return folded(text) if (number := number_in(text)) is None else number


def listed(names: Iterable[object], most: int = LISTED) -> str:
    """Join up to `most` names for a message. The last is always shown: it is often a table's labels."""
    texts = [text if len(text) <= LONGEST_NAME else f"{text[:LONGEST_NAME]}…" for text in map(str, names)]
    if len(texts) > most:
        return f"{', '.join(texts[: most - 1])}, … {texts[-1]} ({len(texts):,} in all)"
    return ", ".join(texts) or "none"
