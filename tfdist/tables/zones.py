"""The time zone in a written date.

pandas reads GMT+1 as POSIX does, one hour behind UTC, where browsers, spreadsheets and people mean one hour ahead. It
also knows no names of zones. So the zone is taken out of the text here, before pandas sees it.
"""

import datetime
import re
import zoneinfo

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
