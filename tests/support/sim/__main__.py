"""Runs a script on the simulator: torchrun --nproc-per-node 2 -m tests.support.sim script.py
[args]"""

import itertools
import os
import runpy
import sys

os.environ["CUDA_VISIBLE_DEVICES"] = ""

from torch.optim.optimizer import register_optimizer_step_post_hook  # noqa: E402

from fsdpc.runtime.compat import untraced  # noqa: E402
from tests.support import sim  # noqa: E402
from tests.support.places import is_fsdpc  # noqa: E402


def main():
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    steps = itertools.count(1)

    @untraced
    def after_step(*_):
        if next(steps) >= sim.WARM_UP:
            # What the script itself waits for, such as a loss to print, is its own affair.
            sim.gpu.host.begin_steady_step(is_fsdpc)

    register_optimizer_step_post_hook(after_step)
    del sys.argv[0]
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
    with sim.running():
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise
    print(f"No hazard on the simulator of rank {os.environ.get('RANK', 0)}.", flush=True)


main()
