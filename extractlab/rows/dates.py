"""Dates and times as an attacker holds them: microseconds since 1970, which float64 keeps exactly."""

import re
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

DAYS = "date"  # the dtype of a column of Python's dates, which have no time of day
TIMES = "datetime64[us]"
SECOND, DAY = 1e6, 86_400e6


def dtype_of(series: Any) -> str:
    """The name of the dtype of a Series of dates. Not every time zone has a name that pandas reads back."""
    import pyarrow as pa

    if series.dtype == object:
        return DAYS
    if pa.types.is_date(kind := pa.array(series[:0]).type):
        return str(series.dtype)
    return f"datetime64[{kind.unit}{f', {kind.tz}' if kind.tz else ''}]"


def are_days(dtype: str) -> bool:
    """Whether it is a type of Python's or Arrow's without a time of day."""
    return dtype == DAYS or dtype.startswith(("date32", "date64"))


def in_another_unit(dtype: str) -> str:
    return re.sub(r"\[\w+", "[us" if "[ns" in dtype else "[ns", dtype)


def as_numbers(series: Any) -> NDArray[np.float64]:
    """A Series of dates, as microseconds with NaN for a missing value."""
    series = series.astype(object) if are_days(dtype_of(series)) else series
    times = series.to_numpy(TIMES, na_value=np.datetime64("NaT"))
    return np.where(np.isnat(times), np.nan, times.astype(np.int64))


def as_series(values: NDArray[np.float64], dtype: str) -> Any:
    """The microseconds as a Series of `dtype`. A date beyond the range of that type is moved to its end."""
    import pandas as pd

    years = ("1678-01-01", "2262-01-01") if "[ns" in dtype else ("0001-01-01", "9999-12-31T23:59:59")
    low, high = np.array(years, TIMES).astype(np.int64)
    whole = np.nan_to_num(values).clip(low, high).astype(np.int64)
    times = pd.Series(whole.astype(TIMES)).mask(np.isnan(values))
    if are_days(dtype):
        days = pd.Series(times.to_numpy("datetime64[D]").astype(object), dtype=object)
        return days if dtype == DAYS else days.astype(dtype)
    return (times.dt.tz_localize("UTC") if "," in dtype else times).astype(dtype)


def as_text(values: NDArray[np.float64], dtype: str) -> list[Any]:
    """The microseconds in ISO 8601, with None for a missing value."""
    cells = zip(values.tolist(), as_series(values, dtype), strict=True)
    return [None if value != value else each.isoformat() for value, each in cells]


def from_text(text: str, dtype: str) -> float:
    """The microseconds of a date in ISO 8601. It raises ValueError for any other text.

    A time without a zone is in the column's. One with a zone has no meaning in a column that has none.
    """
    import pandas as pd

    time, zone = pd.Timestamp(datetime.fromisoformat(text)), dtype.partition(", ")[2].rstrip("]")
    if time.tz and not zone:
        raise ValueError("it has a time zone")
    if zone and not time.tz:
        time = time.tz_localize(zone, ambiguous=True, nonexistent="shift_forward")
    return float(time.to_datetime64().astype(TIMES).astype(np.int64))
