"""The errors that commands report without a traceback."""


class InputError(Exception):
    """A fault in what the user gave us. The message names the file, line or key, and the remedy. Status 2."""


class RunError(Exception):
    """A run that started well cannot go on, as with a full disk or a loss that is not finite. Status 1."""


class Diverged(RunError):
    """The loss, the gradient or the weights are no longer finite."""
