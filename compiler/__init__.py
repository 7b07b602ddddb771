"""The backend: capture, kernels, the import to MLIR, and the emitter."""
