"""The exceptions that report a caller's mistake, as opposed to a bug in the library."""


class UserError(ValueError):
    """The base class. A command line prints these in one line, without a traceback."""


class InvalidArgument(UserError):
    """An argument has the wrong type, shape or value."""


class ModelLoadError(UserError):
    """A model's files are missing, damaged or inconsistent."""
