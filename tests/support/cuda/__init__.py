"""A stand-in for the GPU under torch's real CUDA build. See docs/internals/testing.md.

The C files take the place of the driver, cuBLAS and NCCL, and `__main__.py` preloads them. Nothing
of fsdpc is replaced.
"""
