"""Compile every kernel again, for AArch64, and print how many vector FMAs each has. Nothing runs.

Numba only targets its host, so this takes the LLVM code that it wrote for 16 lanes, which is what
an Arm host gets too. It needs an empty NUMBA_CACHE_DIR, since the cache holds no such code.
"""

import gc
import json
import re

import llvmlite.binding as llvm
import torch

from tests.attention.dense import make_spec
from tinyengine.kernels.cpu.compiler import kernel
from tinyengine.startup.choices import choose_backend, choose_kernels

TRIPLE = "aarch64-unknown-linux-gnu"


def main():
    choose_kernels("numba", torch.float32, torch.device("cpu"))
    choose_backend("numba", make_spec("cpu", torch.float32))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(opt=2)
    counts = {}
    for one in [found for found in gc.get_objects() if type(found) is kernel]:
        for compiled in one.compiled.values():
            module = llvm.parse_assembly(compiled.inspect_llvm())
            module.triple, module.data_layout = TRIPLE, str(machine.target_data)
            fmas = re.findall(r"fmla\s+v\d+\.4s", machine.emit_assembly(module))
            counts.setdefault(one.body.__name__, []).append(len(fmas))
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
