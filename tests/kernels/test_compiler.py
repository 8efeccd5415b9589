"""What gets compiled and when, the cache on disk, and the threads that run the result."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest
import torch
from numba.core import event

import tinyengine
from tests.helpers import random_prompts
from tinyengine import SamplingParams
from tinyengine.kernels.cpu.compiler import kernel
from tinyengine.kernels.cpu.vectors import lane_sum, widen

NOTICE = "tinyengine: compiling the CPU kernels; later starts reuse them\n"
SILU_OF_ONE = """
import torch
from tinyengine.kernels.cpu.activation import activate
print(f"{activate(torch.ones(1, 1), 'silu', False).item():.3f}")
"""


@pytest.fixture
def installed(tmp_path):
    """The kernels' folder in a copy of the package, where nothing has been compiled."""
    source, leave_out = Path(tinyengine.__file__).parent, shutil.ignore_patterns("__pycache__")
    return shutil.copytree(source, tmp_path / "tinyengine", ignore=leave_out) / "kernels" / "cpu"


@pytest.fixture
def start(installed, tmp_path):
    """Starts a process that runs one kernel of that copy. Its home folder is tmp_path / "home"."""
    env = {k: v for k, v in os.environ.items() if k not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    return lambda: subprocess.Popen(
        [sys.executable, "-c", SILU_OF_ONE],
        cwd=tmp_path,
        env=env | {"HOME": str(tmp_path / "home")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_two_first_runs_at_once_then_the_cache_then_a_changed_helper(installed, start):
    firsts = [process.communicate() for process in [start(), start()]]
    assert [out for out, _ in firsts] == ["0.731\n"] * 2
    assert {NOTICE} <= {err for _, err in firsts} <= {NOTICE, ""}
    assert start().communicate() == ("0.731\n", "")

    helper = installed / "exp.py"
    helper.write_text(helper.read_text().replace("series * power_of_two(n)", "1"))
    assert start().communicate() == ("0.500\n", NOTICE)


@pytest.mark.parametrize("has_home", [True, False])
def test_a_read_only_installation(installed, start, tmp_path, has_home):
    # A file in a folder's place stops root too, which permissions would not.
    (installed / "__pycache__").touch()
    if not has_home:
        (tmp_path / "home").touch()
    assert start().communicate() == ("0.731\n", NOTICE)
    assert start().communicate() == ("0.731\n", "" if has_home else NOTICE)


def test_nothing_is_compiled_or_loaded_after_start_up(toy, make_llm, monkeypatch):
    make_llm(dtype="auto")
    monkeypatch.setattr("tinyengine.kernels.cpu.compiler.compile_entry", None)
    sampling = SamplingParams(temperature=1, top_k=4, top_p=0.5, repetition_penalty=2, logprobs=2)
    with event.install_recorder("numba:compile") as compiles:
        for family in ("qwen2", "qwen3", "gpt2"):
            llm = make_llm(toy(family), dtype="auto", kernels="numba", attention_backend="numba")
            for lengths in [(1,), (2, 300), range(1, 20)]:
                llm.generate(random_prompts(*lengths), max_tokens=4)
                llm.generate(random_prompts(*lengths, seed=1), sampling, max_tokens=4)
    assert compiles.buffer == []


@kernel
def _sum_of_row(task, panel, row, out):
    out[0] = lane_sum(widen(panel, row))


def test_bounds_checks_reach_into_the_vector_helpers(monkeypatch):
    """Or the run with NUMBA_BOUNDSCHECK would prove nothing."""
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 1)
    panel, out = torch.ones(3, 32)[:2], torch.zeros(1)
    _sum_of_row(1, panel, 1, out)
    with pytest.raises(IndexError):
        _sum_of_row(1, panel, 2, out)


def test_two_engines_on_two_threads(toy, make_llm):
    shape = {"hidden_size": 256, "num_attention_heads": 8}  # enough work to wake a second thread
    engines = [make_llm(toy(family, **shape), dtype="auto") for family in ("llama", "gpt2")]
    prompts, params = random_prompts(150, 3, 40), SamplingParams(max_tokens=30, logprobs=0)
    wanted, barrier = [llm.generate(prompts, params) for llm in engines], threading.Barrier(2)

    def work(llm):
        torch.set_num_threads(2)
        barrier.wait()
        return [llm.generate(prompts[:count], params) for count in (3, 2, 1, 3)]

    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(2) as pool:
            found = list(pool.map(work, engines))
    finally:
        torch.set_num_threads(threads)
    assert found == [[outputs[:count] for count in (3, 2, 1, 3)] for outputs in wanted]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernels_bring_no_thread_pool_of_their_own(toy):
    """A second OpenMP beside PyTorch's would crash on macOS."""
    script = f"""
import re, sys, torch
def pools():
    return set(re.findall(r"\\S*(?:libg?omp|libiomp|tbb|omppool|workqueue)\\S*", open("/proc/self/maps").read()))
before = pools()
import tinyengine
torch.set_num_threads(2)
llm = tinyengine.LLM({str(toy())!r}, device="cpu", kernels="numba", attention_backend="numba")
llm.generate(list(range(200)))
assert before and pools() == before, pools()
"""  # noqa: E501
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
