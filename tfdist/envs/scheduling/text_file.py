"""Reading a user's trace or speed file."""

from pathlib import Path

from tfdist.errors import UserError


def read_text(path: str | Path, max_megabytes: int) -> str:
    """The text of a UTF-8 file, with every kind of line end as a newline."""
    limit = max_megabytes * 2**20
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8; in a spreadsheet, as CSV UTF-8.") from None
    if len(text) > limit:
        raise UserError(f"{path} is larger than the limit of {max_megabytes} MB.")
    return text
