"""The ops of a step: in PyTorch, and faster in Numba for a CPU and in Triton for a GPU."""
