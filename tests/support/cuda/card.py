"""The stand-in's counters and settings, which `card.h` explains."""

import ctypes
import os

OnWait = ctypes.CFUNCTYPE(None)


class Card(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("capacity", "used", "mallocs", "modules")),
        *((name, ctypes.c_int64) for name in ("contexts", "gathered_bytes", "reduced_bytes")),
        *((name, ctypes.c_double) for name in ("flops", "unaligned_flops")),
        *((name, ctypes.c_double) for name in ("link_rate", "thread_seconds")),
        ("on_wait", OnWait),
    ]

    def devices_with_a_context(self):
        return [index for index in range(self.contexts.bit_length()) if self.contexts >> index & 1]


card = Card.in_dll(ctypes.CDLL(os.environ["LD_PRELOAD"]), "card")
