"""The ops of a step. Each has one signature, and is written in PyTorch and again in Numba."""
