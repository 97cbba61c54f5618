"""Durations and points in time, as seconds."""

import datetime
import itertools
import re
from collections.abc import Sequence

import dateutil.parser

from tfdist.tables.numbers import is_blank, is_number
from tfdist.tables.table import Table
from tfdist.tables.zones import split_zone

_DAY = 86400
_SPELLINGS = {
    1e-9: "ns nanoseconds",
    1e-6: "us microseconds",
    1e-3: "ms msec millis milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    _DAY: "d day days",
}
UNITS = {word: seconds for seconds, words in _SPELLINGS.items() for word in words.split()}
DATE_ORDERS = ("dmy", "mdy", "ymd")

# [D-]HH:MM[:SS] as Slurm writes it, or with "D days" in front as Python and pandas do.
_CLOCK = re.compile(r"(?:(\d+)(?:-| days?,? ))?(\d+):([0-5]\d)(?::([0-5]\d))?([.,]\d+)?")
_QUANTITY = re.compile(r"(\d[\d.,]*)\s*([a-z]+),?\s*")
_NUMERIC_DATE = re.compile(r"(\d{1,4})([./-]) ?(\d{1,2})\2 ?(\d{1,4})\.?(?:[ T,_]+(.*))?")
_MONTH_NAME = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
# What databases and programs write among dates for something that has not happened. It is read as 1970.
_NO_DATE = re.compile(r"(0|-1)([.,]0*)?|0000-00-00.*|0001-01-01.*")
_SAMPLED_CELLS = 9
_NO_YEAR = datetime.datetime(4, 1, 1)
_EPOCH = datetime.datetime(1970, 1, 1)


def parse_duration(text: str, table: Table, unit: float | None) -> float:
    """A number of `unit`s or else of seconds, a clock's reading such as 1-02:00:00, or a text such as 1h 30m."""
    if text.isdecimal() or is_number(text):
        return table.number(text) * (unit or 1)
    if clock := _CLOCK.fullmatch(text):
        days, first, second, third, fraction = clock.groups()
        fraction = float(fraction.replace(",", ".")) if fraction else 0.0
        if days or third or unit == 3600:
            return int(days or 0) * _DAY + int(first) * 3600 + int(second) * 60 + int(third or 0) + fraction
        if unit in (1, 60) or fraction:
            return int(first) * 60 + int(second) + fraction
        raise ValueError(f"{text} could be hours or minutes. Write {text}:00 or 0:{int(first):02}:{second}.")
    words = re.sub(r"^pt|^p(\d+d)t?", r"\1", text.lower())  # ISO 8601 writes P1DT2H.
    quantities = _QUANTITY.findall(words)
    if not quantities or _QUANTITY.sub("", words) or any(word not in UNITS for _, word in quantities):
        raise ValueError(f"{text!r} is not a number, a date or a time such as 1-02:30:00")
    return sum(table.number(number) * UNITS[word] for number, word in quantities)


def parse_times(table: Table, fields: Sequence[str], rows: Sequence[int], form: str | None) -> tuple[list, bool]:
    """Columns of one kind of time, with NaN for blanks, and whether they are dates, which count from 1970.

    Args:
        table: The file.
        fields: The columns.
        rows: Which of their cells.
        form: One of `UNITS` or `DATE_ORDERS`, if the user has said.
    """
    cells = (table.cell(field, row) for field in fields for row in rows)
    written = (cell for cell in cells if not is_blank(cell) and not _NO_DATE.fullmatch(cell))
    # Several cells decide, so that an odd first one does not.
    are_dates = [_is_date(cell) for cell in itertools.islice(written, _SAMPLED_CELLS)]
    if not are_dates or sum(are_dates) < len(are_dates) / 2:
        unit = UNITS.get(form or "")
        return [table.parse_column(f, rows, lambda text: parse_duration(text, table, unit)) for f in fields], False
    parser = _DateParser(form if form in DATE_ORDERS else _date_order(table, fields[0], rows))
    return [table.parse_column(field, rows, parser) for field in fields], True


def _is_date(text: str) -> bool:
    return bool(_NUMERIC_DATE.fullmatch(text) or _MONTH_NAME.search(text) or re.match(r"\d{8}T\d", text))


def _date_order(table: Table, field: str, rows: Sequence[int]) -> str:
    """The order of day, month and year in dates that do not start with a year of four digits."""
    dates: dict[tuple[str, ...], int] = {}
    for name in dict.fromkeys([field, *(name for name in table.cells if name.endswith("_time"))]):
        for row in rows:
            cell = table.cell(name, row)
            if not cell[:4].isdecimal() and (date := _NUMERIC_DATE.fullmatch(cell)):
                dates.setdefault((*date.groups()[:4], name), row)
    if any(int(first) > 12 or separator == "." for first, separator, *_ in dates):
        return "dmy"
    # On a single day, the order changes no interval.
    if any(int(second) > 12 for _, _, second, *_ in dates) or len({date[:4] for date in dates}) <= 1:
        return "mdy"
    if all(int(first) == int(second) for first, _, second, *_ in dates):
        return "mdy"
    (*_, field), row = next(iter(dates.items()))
    option = f"--columns={field}={table.names[field]}"
    raise table.error(
        field, row, f"{table.cell(field, row)} could have the day or the month first. Give {option}:dmy or {option}:mdy"
    )


class _DateParser:
    """Reads dates that all have offsets from UTC, or else are all in one time zone."""

    def __init__(self, order: str | None) -> None:
        self._order = order
        self._first_zone: tuple[str, str] | None = None

    def __call__(self, text: str) -> float:
        if _NO_DATE.fullmatch(text):
            return 0.0
        self._zone = ""
        local, known_zone = split_zone(text)
        try:
            moment = self._parse(local)
            moment = moment.replace(tzinfo=known_zone) if known_zone else moment
        except (ValueError, ArithmeticError):
            raise ValueError(f"{text!r} is not a date such as 2025-03-01 08:00:00+01:00, as the others are") from None
        if self._zone == "CDT":  # Wherever CST has a summer time, it is an hour ahead.
            self._zone, moment = "CST", moment - datetime.timedelta(hours=1)
        zone = "an offset" if moment.tzinfo else self._zone
        self._first_zone = self._first_zone or (zone, text)
        if zone != self._first_zone[0]:
            raise ValueError(
                f"{text} and {self._first_zone[1]} are not in one time zone. Give all dates an offset, such as +01:00"
            )
        return moment.timestamp() if moment.tzinfo else (moment - _EPOCH).total_seconds()

    def _parse(self, text: str) -> datetime.datetime:
        if date := _NUMERIC_DATE.fullmatch(text):
            first, _, second, third, time = date.groups()
            parts = dict(zip("ymd" if len(first) == 4 else str(self._order), (first, second, third), strict=True))
            year = parts["y"] if len(parts["y"]) == 4 else f"20{parts['y']:0>2}"
            text = f"{year}-{parts['m']:0>2}-{parts['d']:0>2} {time or '00:00'}"
            datetime.date.fromisoformat(text[:10])  # dateutil would swap a month of 13 with the day.
        elif is_number(text):
            raise ValueError(text)
        try:
            return datetime.datetime.fromisoformat(text)
        except ValueError:
            moment = dateutil.parser.parse(text, default=_NO_YEAR, tzinfos=self._offset)
        if moment.year == _NO_YEAR.year:
            raise ValueError(text)
        return moment

    def _offset(self, name: str | None, offset: int | None) -> int | None:
        """Names such as CST mean different offsets in different places, so they are only compared."""
        if offset:  # `split_zone` has left it, so it is one such as CET+1, whose sign can be read both ways.
            raise ValueError(name)
        self._zone = name or ""
        return offset
