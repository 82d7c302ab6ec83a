"""The warning that the passes and the checks share."""


class ScheduleWarning(UserWarning):
    """The program runs, but may hang or give a wrong derivative: it relies on buffers or timing, or a mark is wrong."""
