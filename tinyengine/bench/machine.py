"""What this machine can do at best, and how much of it a run used."""

import math
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open

from tinyengine.bench.workloads import Workload
from tinyengine.loading.checkpoint import Checkpoint
from tinyengine.loading.weights import FLOAT_TYPES
from tinyengine.models.layers import Linear
from tinyengine.startup.choices import choose_kernels


@dataclass(frozen=True)
class Machine:
    bytes_per_s: float
    flops_per_s: float


def measure_machine(device: torch.device, dtype: torch.dtype) -> Machine:
    """The best of several tries at summing an array that fits no cache, and at a large matmul."""

    def fastest(work: Callable[[], torch.Tensor]) -> float:
        times = []
        for _ in range(8):
            started = time.perf_counter()
            work().flatten()[0].item()  # reading a value waits for a GPU to finish
            times.append(time.perf_counter() - started)
        return min(times)

    size = 1024 if device.type == "cpu" else 8192
    array = torch.ones(2**27 if device.type == "cpu" else 2**29, device=device)
    square = torch.randn(size, size, device=device, dtype=dtype)
    multiply = partial(Linear(choose_kernels("auto", dtype, device), square, None, dtype), square)
    return Machine(array.nbytes / fastest(array.sum), 2 * size**3 / fastest(multiply))


@dataclass(frozen=True)
class Limit:
    """A model of the least time that a workload could take. It counts only the matmuls."""

    machine: Machine
    num_weights: int  # those that a decode step multiplies by
    num_head_weights: int  # of which a prompt needs these for its last token only
    num_bytes: int

    @classmethod
    def of(cls, machine: Machine, checkpoint: Checkpoint, dtype: torch.dtype) -> "Limit":
        head = checkpoint.config.vocab_size * checkpoint.config.hidden_size
        count, itemsize = head, dtype.itemsize
        for file in checkpoint.weight_files:
            with safe_open(file, "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118 (it is not a dict)
                    stored = tensors.get_slice(name)
                    if len(stored.get_shape()) == 2 and re.search(r"\.\d+\.", name):  # in a layer
                        count += math.prod(stored.get_shape())
                        itemsize = min(dtype.itemsize, FLOAT_TYPES[stored.get_dtype()].itemsize)
        return cls(machine, count, head, count * itemsize)

    def reading(self, num_passes: float) -> float:
        return num_passes * self.num_bytes / self.machine.bytes_per_s

    def seconds(self, workload: Workload, num_outputs: int) -> float:
        """Prefill is compute-bound. A decode step is compute-bound or memory-bound."""
        num_inputs = sum(map(len, workload.prompts))
        prefill = 2 * (self.num_weights - self.num_head_weights) * num_inputs
        num_decoded = num_outputs - len(workload.prompts)
        arithmetic = 2 * self.num_weights * num_decoded / self.machine.flops_per_s
        decode = max(arithmetic, self.reading(num_decoded / workload.at_a_time))
        return prefill / self.machine.flops_per_s + decode


def memory_mb(field: str = "VmHWM") -> float | None:
    """This process's resident memory: VmHWM is its peak, and VmRSS its present size."""
    if sys.platform == "linux":  # getrusage would report the parent's peak, if that was higher
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024
    if sys.platform == "darwin" and field == "VmHWM":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return None
