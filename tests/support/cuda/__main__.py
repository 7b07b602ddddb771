"""Runs Python on the stand-in: python -m tests.support.cuda ARGUMENTS OF PYTHON"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).parent
SITE = Path(sysconfig.get_path("purelib"))
BUILD = Path(sys.prefix) / "cuda-stand-in"
LIBRARY = BUILD / "libcuda.so.1"  # the driver's name, under which Triton looks for it

_HEADERS = ("nvidia/cu13/include", "triton/backends/nvidia/include")


def functions(library, which):
    listing = ["nm", "--dynamic", "--just-symbols", f"--{which}-only", library]
    return {line.partition("@")[0] for line in subprocess.check_output(listing, text=True).split()}


def other_functions():
    """All of the runtime and the driver, and what torch takes from cuBLAS and NCCL."""
    runtime = functions(SITE / "nvidia/cu13/lib/libcudart.so.13", "defined")
    driver = re.findall(r"\bcu[A-Z]\w+", (SITE / _HEADERS[0] / "cuda.h").read_text())
    taken = functions(SITE / "torch/lib/libtorch_cuda.so", "undefined")
    wanted = re.compile(r"(__)?cuda[A-Z]|cu(?!File)[A-Z]|cublas|nccl(?!GetVersion)")
    return sorted(filter(wanted.match, {*runtime, *driver, *taken}))


def build():
    """A function that the C files do not define reports success."""
    BUILD.mkdir(exist_ok=True)
    defaults = BUILD / "defaults.c"
    weak = "__attribute__((weak)) long {}(void) {{ return 0; }}\n"
    defaults.write_text("".join(map(weak.format, other_functions())))
    flags = ["-O1", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY.name}"]
    flags += [f"-isystem{SITE / folder}" for folder in _HEADERS]
    sources = [*SOURCES.glob("*.c"), defaults]
    subprocess.run(["gcc", *flags, *sources, "-o", LIBRARY, "-lm"], check=True)


def main():
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if not (SITE / _HEADERS[0]).is_dir():
        sys.exit(f"{sys.executable} has no CUDA 13 build of torch. `make test-cuda` installs one.")
    newest = max(file.stat().st_mtime for file in SOURCES.glob("*.[ch]"))
    if not LIBRARY.exists() or LIBRARY.stat().st_mtime < newest:
        build()
    settings = {
        "LD_PRELOAD": str(LIBRARY),
        "TRITON_LIBCUDA_PATH": str(BUILD),
        # Kernels that were tuned on an invented clock must never reach a real GPU's cache.
        "TORCHINDUCTOR_CACHE_DIR": str(BUILD / "inductor"),
        "TRITON_CACHE_DIR": str(BUILD / "triton"),
        # The kernels never run, so optimizing their machine code would only take time.
        "DISABLE_PTXAS_OPT": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # it would need NVML, which has no stand-in
    }
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | settings)


main()
