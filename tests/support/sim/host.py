"""What the host knows to be finished, and where a steady step may block it."""

import contextlib

from tests.support.places import here
from tests.support.sim.clocks import Clock

_COPYING_OUT = (
    "CudaEvent.synchronize",
    "Reduction.finish",
    "Gradients._finish",
    "Gradients._land_oldest",
)


def _is_by_design(place, event, step):
    def called_from(*functions):
        return tuple(line.function for line in place[: len(functions)]) == functions

    return (
        # The throttle of MAX_JOBS_IN_FLIGHT.
        called_from("CudaStreams.submit")
        # A time from an earlier step.
        or (called_from("CudaStreams.seconds") and event.step < step)
        # The flags of a forward's comparisons, which are read after its backward.
        or called_from("CudaEvent.synchronize", "Comparisons.first_error")
        # The script asked for the times.
        or (called_from("CudaStreams.seconds") and place[-1].function == "explain")
        # Offloaded gradients land at the end of backward, or once later ones are on their way.
        or called_from(*_COPYING_OUT, "Gradients.complete")
        or (called_from(*_COPYING_OUT, "Gradients.receive") and not event.is_latest())
        # The script may read optimizer state that is on the host.
        or called_from("CudaStreams.synchronize", "finish")
        # The script or the optimizer is about to write to shards that may be being copied in.
        or called_from("CudaStreams.synchronize", "_end_outermost")
        or called_from("CudaStreams.synchronize", "ModelState.before_optimizer_step")
    )


class Host:
    def __init__(self, hazards):
        self.hazards, self.clock, self.step = hazards, Clock(), 0
        self.judges = None  # in a steady step, says whether a source file's waits count

    def begin_steady_step(self, judges=lambda file: True):
        self.step, self.judges = self.step + 1, judges

    @contextlib.contextmanager
    def steady_step(self):
        self.begin_steady_step()
        try:
            yield
        finally:
            self.judges = None

    def wait(self, clock, what, event=None):
        self.clock.join(clock)
        place = self.judges and here()
        if place and self.judges(place[0].file) and not _is_by_design(place, event, self.step):
            self.hazards.add("a host synchronisation in a steady step", f"{what} at {place}")
