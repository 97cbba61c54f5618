"""Columns of durations and of points in time, as seconds.

GMT+1 is read as one hour ahead of UTC, which is what browsers, spreadsheets and people mean. pandas would read it as
one hour behind, as POSIX does, and knows no names of zones. So `split_zone` reads a date's zone, and pandas the rest.
"""

import datetime
import itertools
import re
import zoneinfo
from collections.abc import Sequence

import pandas as pd

from tfdist.tables.table import BLANKS, Table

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
_NO_NUMBER = re.compile("[:dhms]", re.IGNORECASE)
_QUANTITY = re.compile(r"(\d[\d.,]*)\s*([a-z]+),?\s*")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d[ T]")
_NUMERIC_DATE = re.compile(r"(\d{1,4})([./-]) ?(\d{1,2})\2 ?(\d{1,4})\.?(?:[ T,_]+(.*))?")
_OTHER_DATE = re.compile(r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|^\d{8}T\d", re.IGNORECASE)
# What databases and programs write among dates for something that has not happened. It is read as 1970.
_NO_DATE = re.compile(r"(0|-1)([.,]0*)?|0000-00-00.*|0001-01-01.*")
_NOT_A_DATE = "{!r} is not a date such as 2025-03-01 08:00:00+01:00, as the others are"
_SAMPLED_CELLS = 9


def read_durations(table: Table, cells: pd.Series, form: str | None) -> pd.Series:
    """Numbers in the unit `form` or else in seconds, clock readings such as 1-02:00:00, or texts such as 1h 30m."""
    unit = UNITS.get(form or "")

    def in_units(text: str) -> float | None:
        return _seconds(text, table, unit) / (unit or 1) if _NO_NUMBER.search(text) else None

    return table.numbers(cells, in_units) * (unit or 1)


def _seconds(text: str, table: Table, unit: float | None) -> float:
    """Reads the text without pandas.Timedelta, which lacks Slurm's forms and would misread 1,5h and PT1.5H."""
    if clock := _CLOCK.fullmatch(text):
        days, first, second, third, fraction = clock.groups()
        fraction = float(fraction.replace(",", ".")) if fraction else 0.0
        if days or third or unit == 3600:
            return int(days or 0) * _DAY + int(first) * 3600 + int(second) * 60 + int(third or 0) + fraction
        if unit in (1, 60) or fraction:
            return int(first) * 60 + int(second) + fraction
        raise ValueError(f"{text} could be hours or minutes. Write {text}:00 or 0:{int(first):02}:{second}.")
    # ISO 8601 writes P1DT2H. An M before its T means months, which have no fixed length, and so is refused.
    words, is_iso = re.subn(r"^p(\d[\d.,]*d)?(t|$)", r"\1", text.lower())
    quantities = _QUANTITY.findall(words)
    if not quantities or _QUANTITY.sub("", words) or any(word not in UNITS for _, word in quantities):
        raise ValueError(f"{text!r} is not a number, a date or a time such as 1-02:30:00")
    if is_iso:  # It has no thousands separator, so PT1.500S is a second and a half, whatever the file's decimal mark.
        return sum(float(number.replace(",", ".")) * UNITS[word] for number, word in quantities)
    return sum(float(table.with_point(number)) * UNITS[word] for number, word in quantities)


def read_times(table: Table, columns: Sequence[pd.Series], form: str | None) -> tuple[list[pd.Series], bool]:
    """Columns of one kind of time, with NaN for blanks, and whether they are dates, which count from 1970.

    `form` is one of `UNITS` or `DATE_ORDERS`, if the user has said.
    """
    written = (
        cell for cells in columns for cell in cells if cell.lower() not in BLANKS and not _NO_DATE.fullmatch(cell)
    )
    # Several cells decide, so that an odd first one does not.
    are_dates = [_is_date(cell) for cell in itertools.islice(written, _SAMPLED_CELLS)]
    if not are_dates or sum(are_dates) < len(are_dates) / 2:
        return [read_durations(table, cells, form) for cells in columns], False
    order = form if form in DATE_ORDERS else _date_order(table, columns[0].name)
    zones: dict[str, str] = {}
    return [_read_dates(table, cells, str(order), zones) for cells in columns], True


def _is_date(text: str) -> bool:
    return bool(_NUMERIC_DATE.fullmatch(text) or _OTHER_DATE.search(text))


def _date_order(table: Table, field: str) -> str:
    """The order of day, month and year in dates such as 01/03/2025. pandas would guess it anew for each date."""
    dates: dict[tuple[str, ...], int] = {}
    for name in dict.fromkeys([field, *(name for name in table.names if name.endswith("_time"))]):
        for row, cell in table[name].items():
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
        field, row, f"{table[field][row]} could have the day or the month first. Give {option}:dmy or {option}:mdy"
    )


def _read_dates(table: Table, cells: pd.Series, order: str, zones: dict[str, str]) -> pd.Series:
    """The dates must all tell their offsets from UTC, or be in one zone. `zones` gathers a date of each that is met."""

    def split(text: str) -> tuple[str, object]:
        local, zone, name = split_zone(text)
        if not _is_date(local):  # pandas would take a time alone, or the word "now", for today.
            raise ValueError(_NOT_A_DATE.format(text))
        zones.setdefault(name, text)
        if name != (first := next(iter(zones))):
            raise ValueError(
                f"{text} and {zones[first]} are not in one time zone. Give all dates an offset, such as +01:00"
            )
        return _year_first(local, order), zone

    is_unset = cells.str.fullmatch(_NO_DATE)
    parts = table.convert(cells.mask(is_unset, ""), split).dropna()
    dates = pd.DataFrame(parts.tolist(), parts.index, columns=["local", "zone"], dtype=object)
    local = pd.to_datetime(dates["local"], format="mixed", errors="coerce", utc=True).dt.tz_localize(None)
    is_date = local.dt.year.between(1900, 2200)  # A date without a year gets the year 1.
    table.unreadable(~is_date, cells.name, _NOT_A_DATE.format)
    seconds = pd.Series(0.0, cells.index).where(is_unset)
    for zone, moments in local[is_date].groupby(dates["zone"], sort=False):
        moments = moments.dt.tz_localize(zone, ambiguous=True, nonexistent=pd.Timedelta(hours=1))
        seconds[moments.index] = (moments - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    return seconds


def _year_first(text: str, order: str) -> str:
    if _ISO_DATE.match(text) or not (date := _NUMERIC_DATE.fullmatch(text)):
        return text
    first, _, second, third, time = date.groups()
    parts = dict(zip("ymd" if len(first) == 4 else order, (first, second, third), strict=True))
    year = parts["y"] if len(parts["y"]) == 4 else f"20{parts['y']:0>2}"
    return f"{year}-{parts['m']:0>2}-{parts['d']:0>2} {time or '00:00'}"


_PLAIN = re.compile(r"\d{4}-\d\d-\d\d[ T][\d:.]+")
_OFFSET = re.compile(
    r"""(?: \(?(?<![a-z/])(?:GMT|UTC?)\ ? | (?P<time>(?::\d\d|T\d{4,6})(?:[.,]\d+)?|\s) )
        (?P<sign>[-+\u2212]) (?P<hours>0?\d|1[0-4]) (?::?(?P<minutes>[0-5]\d))? (?![\d.:]) \)?
        (?: \ ?[(\[].*[)\]] | \ [a-z]{3,5}$ | \ [-+]\d+$ )?  # The zone's name may follow, and adds nothing.""",
    re.VERBOSE | re.IGNORECASE,
)
_PLACE = re.compile(r"[(\[]?(?<![\w/])([A-Z][A-Za-z]+(?:/[A-Z][\w+-]*)+)[)\]]?")
# The hours ahead of UTC, for abbreviations that have one meaning. CST and IST have several.
_ABBREVIATIONS = {
    -9: "AKST",
    -8: "PST AKDT",
    -7: "MST PDT",
    -6: "MDT",
    -5: "EST",
    -4: "EDT",
    0: "Z UTC UT GMT WET",
    1: "CET MEZ BST WEST",
    2: "CEST MESZ EET",
    3: "EEST",
    8: "HKT SGT AWST",
    9: "JST KST",
    10: "AEST",
    11: "AEDT",
    12: "NZST",
    13: "NZDT",
}
_HOURS = {name: hours for hours, names in _ABBREVIATIONS.items() for name in names.split()}
_ABBREVIATION = re.compile(rf"\(?(?<![a-z])({'|'.join(_HOURS)})(?![a-z]| ?[-+]\d)\)?", re.IGNORECASE)
# Any other word in capitals after the time, such as IST.
_OTHER_ABBREVIATION = re.compile(
    r"(?<=[\dM]) \(?(?![AP]M|AT\b|JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC)([A-Z]{2,5})\b\)?(?![-+])"
)
# An offset that none of the above has read, such as CET+1, whose sign can be meant both ways.
_OTHER_OFFSET = re.compile(r"\+|(?::|\dT)[\d.,]+[a-z ]*-", re.IGNORECASE)
_KNOWN = "an offset"


def split_zone(text: str) -> tuple[str, datetime.tzinfo, str]:
    """The date without its zone, the zone, and a name that dates must share to be comparable.

    Where the text does not tell its offset from UTC, any zone gives the same intervals, so UTC is returned.
    """
    if _PLAIN.fullmatch(text):  # Most dates are plain, and a log may have millions.
        return text, datetime.UTC, ""
    name = _KNOWN
    if found := _OFFSET.search(text):
        offset = datetime.timedelta(hours=int(found["hours"]), minutes=int(found["minutes"] or 0))
        zone: datetime.tzinfo = datetime.timezone(offset if found["sign"] == "+" else -offset)
    elif found := _PLACE.search(text):
        try:
            zone = zoneinfo.ZoneInfo(found[1])
        except (LookupError, OSError):
            raise ValueError(f"there is no time zone {found[1]}") from None
    elif found := _ABBREVIATION.search(text):
        zone = datetime.timezone(datetime.timedelta(hours=_HOURS[found[1].upper()]))
    elif found := _OTHER_ABBREVIATION.search(text):
        # CST is the name of several zones, but wherever it has a summer time, that is CDT and an hour ahead.
        hours, name = (1, "CST") if found[1] == "CDT" else (0, found[1])
        zone = datetime.timezone(datetime.timedelta(hours=hours))
    else:
        zone, name = datetime.UTC, ""
    local = f"{text[: found.start()]}{found.groupdict().get('time') or ''}{text[found.end() :]}" if found else text
    if _OTHER_OFFSET.search(local):
        raise ValueError(f"{text!r} is not a date with a clear offset from UTC, such as 2025-03-01 08:00:00+01:00")
    return local.strip(), zone, name


def may_be_repeated_hour(text: str, seconds: float) -> bool:
    """Whether a date, so many seconds after 1970, has no offset and is early on a Sunday when clocks may go back."""
    moment = datetime.datetime.fromtimestamp(seconds, datetime.UTC)
    return (
        moment.month in (4, 10, 11) and moment.isoweekday() == 7 and moment.hour < 4 and split_zone(text)[2] != _KNOWN
    )
