"""The kernels compile for real cards. That needs no GPU, and shows nothing about their results."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# The most that one program may have, from the CUDA programming guide. sm80 allows 163 KiB, but the
# sm86 and sm89 cards of its family only 99.
SHARED_MEMORY = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}

# dtype:head size:group. Per dtype, the widest tile and the longest, each with its largest group.
CASES = ["float16:256:32", "float16:128:64", "float32:256:16", "float32:128:32", "float16:16:1"]
BFLOAT16_CASES = ["bfloat16:128:4", "bfloat16:80:7"]


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_each_kernel_compiles_within_shared_memory(capability):
    pytest.importorskip("triton")
    cases = CASES + BFLOAT16_CASES if capability >= 80 else CASES
    result = subprocess.run(
        [sys.executable, "-m", "tests.attention.compile_kernels", str(capability), *cases],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    launches = [json.loads(line) for line in result.stdout.splitlines()]

    kernels = ["write_kv_kernel", "decode_kernel", "merge_kernel", "mixed_kernel"]
    assert {(x["case"], x["kernel"]) for x in launches} == {(c, k) for c in cases for k in kernels}
    for launch in launches:
        assert launch["is_cubin"], launch
        assert launch["shared"] <= SHARED_MEMORY[capability], launch
        assert not launch["tf32"], launch
        multiplies = launch["kernel"] in ("decode_kernel", "mixed_kernel")
        if multiplies and capability >= 80 and "float16" in launch["case"]:
            assert launch["tensor_cores"], launch
