"""The errors that tilesweep raises on purpose. Each message is short and names the cause."""


class TilesweepError(Exception):
    """Base of every error that is reported without a traceback."""


class InputError(TilesweepError, ValueError):
    """The user's config, file or argument is malformed or missing."""


class Rejected(InputError):
    """The config is well formed, but this kernel or target cannot honour it."""


class BuildError(TilesweepError):
    """The compiler refused the source, or is not installed."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log
