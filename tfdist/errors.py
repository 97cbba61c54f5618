"""The errors that reach a user as one message instead of a traceback."""


class TfdistError(Exception):
    """A failure whose message says what is wrong, where, and what to do next."""

    exit_status = 1


class UserError(TfdistError):
    """The user's flags, files or machine cannot work as given."""

    exit_status = 2
