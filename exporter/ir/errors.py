"""What building or interpreting IR can raise."""


class IRError(Exception):
    """The IR is ill-formed. This is a fault in the code that built it."""


class Inexpressible(Exception):
    """A valid computation cannot be expressed in the IR or for a target. The message tells the user why."""


class CheckFailure(ValueError):
    """The interpreter met values that fail a check of the graph. `place` is the model's line."""

    place = ""
