"""The exception for invalid input."""


class InputError(ValueError):
    """An argument, file or model from the user is invalid.

    The message names the parameter, its value and the remedy. Pages and commands display it
    without a traceback. Any other exception is a bug in this package.
    """
