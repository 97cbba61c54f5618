"""The errors that reach a user as one message instead of a traceback."""


class TfdistError(Exception):
    """A failure whose message says what is wrong, where, and what to do next."""

    exit_status = 1


class UserError(TfdistError):
    """The user's flags, files or machine cannot work as given."""

    exit_status = 2


class DisconnectedError(TfdistError):
    """A call to another task failed. A new coordinator may get through."""


class Abandoned(BaseException):
    """The step in progress is given up, because the coordinator must leave. Not for a system to catch."""


class ReportedError(TfdistError):
    """A child process failed, and has already said why."""

    def __init__(self, exit_status: int, cause: str = "") -> None:
        super().__init__(cause or "training stopped with the error above")
        self.exit_status = exit_status
