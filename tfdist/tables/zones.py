"""The time zone in a written date.

dateutil reads GMT+1 as POSIX does, one hour behind UTC. Browsers, spreadsheets and people mean one hour ahead, so the
zone is taken out of the text here, before dateutil sees it.
"""

import datetime
import re
import zoneinfo

_PLAIN = re.compile(r"\d{4}-\d\d-\d\d[ T][\d:.]+")
_OFFSET = re.compile(
    r"""(?: \(?(?<![a-z/])(?:GMT|UTC?)\ ? | (?P<time>:\d\d(?:[.,]\d+)?|\s) )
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


def split_zone(text: str) -> tuple[str, datetime.tzinfo | None]:
    """The date without its zone, and the zone if the text tells its offset from UTC."""
    if _PLAIN.fullmatch(text):  # Most dates are, and a log may have millions.
        return text, None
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
    else:
        return text, None
    time = found.groupdict().get("time") or ""
    return f"{text[: found.start()]}{time}{text[found.end() :]}".strip(), zone


def may_be_repeated_hour(text: str, seconds: float) -> bool:
    """Whether a date, so many seconds after 1970, has no zone and is early on a Sunday when clocks may go back."""
    if split_zone(text)[1]:
        return False
    moment = datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=seconds)
    return moment.month in (4, 10, 11) and moment.isoweekday() == 7 and moment.hour < 4
