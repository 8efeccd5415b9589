"""Compile, for a card that need not be present, exactly what the Triton back end would launch.

    TRITON_INTERPRET=0 python -m tests.attention.compile_kernels 90 float16:128:4 ...

Each case is dtype:head size:group. It prints one line of JSON per launch.
"""

import dataclasses
import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.attention.dense import PagedCase, make_spec
from tinyengine.attention.triton_backend import TritonBackend


def main(capability, cases):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        report = {
            "case": case,
            "kernel": kernel.name,
            "is_cubin": kernel.asm["cubin"].startswith(b"\x7fELF"),
            "shared": kernel.metadata.shared,
            "tf32": ".tf32" in kernel.asm["ptx"],
            "tensor_cores": "mma" in kernel.asm["ptx"],
        }
        print(json.dumps(report))

    triton.JITFunction.run = compile_only
    for case in cases:
        dtype, head_dim, group = case.split(":")
        spec = make_spec("cpu", getattr(torch, dtype), int(group), int(head_dim))
        backend = TritonBackend(dataclasses.replace(spec, device=torch.device("meta")))
        for query_len in (1, 5):
            batch = PagedCase(spec, [20], [query_len])
            inputs = batch.qkv[0][20:].split(batch.heads, dim=1)
            backend.prepare(batch.metadata, batch.kv_cache)(0, *inputs)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
