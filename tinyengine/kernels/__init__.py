"""The ops of a step. Each has one signature, and is written in PyTorch, Numba and Triton."""
