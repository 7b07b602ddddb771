"""What the simulator found."""

from collections import Counter


class Hazard(AssertionError):
    """The code would be wrong, or would stall, on a GPU."""


class Hazards:
    """They are raised late, because many show in a destructor, and fsdpc handles exceptions."""

    def __init__(self):
        self.found = Counter()

    def add(self, kind, *details):
        message = "\n    ".join([kind, *details])
        self.found[message] += 1
        return message

    def check(self):
        found, self.found = self.found, Counter()
        if found:
            lines = [f"  {count} x {message}" for message, count in list(found.items())[:8]]
            raise Hazard("\n".join([f"{len(found)} hazard(s) on the simulator:", *lines]))
