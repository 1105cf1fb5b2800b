"""Finds a value among a model's categories, also where a person or a spreadsheet has spelt it otherwise."""

import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from decimal import Decimal, InvalidOperation
from functools import cached_property

Category = str | bool | int | float
SPREADSHEET_ERRORS = frozenset({"#n/a", "#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"})
# What people write for a missing value. Among text, any of them can also be a category, as NA is a region.
MISSING_MARKS = SPREADSHEET_ERRORS | {"", "?", "n/a", "nan", "null", "<na>", "na", "none", "-", "."}


class Spellings:
    """A list of categories. Once it is built, a search takes the same time however long the list is."""

    def __init__(self, categories: Sequence[Category]) -> None:
        self._categories = categories
        self.exact = {each: place for place, each in enumerate(categories)}

    def find(self, value: Category, retyped: bool = False) -> int | None:
        """The place of `value`, or of the only category that differs from it in spaces, case or type.

        The number 1234 can be the postcode "01234". The text "1234" can be so only if it may have been
        `retyped`, as a spreadsheet does with text that looks like a number.
        """
        if (place := self.exact.get(value)) is not None:
            return place
        if isinstance(value, str) and (place := self._by_text.get(clean(value).casefold())) is not None:
            return place
        if (number := number_in(value)) is None or (place := self._by_number.get(number)) is None:
            return None
        both_text = isinstance(value, str) and isinstance(self._categories[place], str)
        return place if not both_text or (retyped and str(value).strip() == shortest(number)) else None

    @property
    def may_have_numbers(self) -> bool:
        """Whether any category is a number or spells one, or else no category is known."""
        return bool(self._by_number or not self.exact)

    @cached_property
    def _by_text(self) -> dict[Hashable, int | None]:
        return unique_places(
            clean(each).casefold() if isinstance(each, str) else None for each in self._categories
        )

    @cached_property
    def _by_number(self) -> dict[Hashable, int | None]:
        return unique_places(map(number_in, self._categories))


def unique_places(keys: Iterable[Hashable]) -> dict[Hashable, int | None]:
    """The place of each key but None. A key that occurs twice has no place."""
    places: dict[Hashable, int | None] = {}
    for place, key in enumerate(keys):
        if key is not None:
            places[key] = None if key in places else place
    return places


def clean(text: str) -> str:
    """The text without outer spaces, and with accents joined to their letters, which macOS stores apart."""
    return unicodedata.normalize("NFC", text.strip().strip("\0"))


def marks_missing(value: Category) -> bool:
    return isinstance(value, str) and value.strip().lower() in MISSING_MARKS


def number_in(value: Category) -> Decimal | None:
    """The exact number that a value is or spells. 1, "1.0" and "True" are the same number."""
    text = str(value).strip().lower()
    try:
        number = Decimal({"false": "0", "true": "1"}.get(text, text))
    except InvalidOperation:
        return None
    # Python would read 2024_01 as a number, and take minutes to write out 1e999999999.
    return number if number.is_finite() and "_" not in text and abs(number.adjusted()) < 400 else None


def shortest(number: Decimal) -> str:
    """A number as a spreadsheet writes it, without leading or trailing zeros."""
    return str(int(number)) if number == number.to_integral_value() else f"{number:f}".rstrip("0")
