"""A forked child generates or gets a clear error. It never hangs, and never harms its parent."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tinyengine import SamplingParams

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

# The children leave by sys.exit, so that they run all of Python's clean-up.
PREAMBLE = """
import os, signal, sys, threading, torch, tinyengine
torch.set_num_threads(2)
MODEL, PROMPT = sys.argv[1], list(range(200))

def in_a_child(*actions):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return
    signal.alarm(60)
    for action in actions:
        try:
            action()
            print("done", flush=True)
        except RuntimeError as error:
            print(error, flush=True)
    sys.exit()

def check(generate):
    assert generate(PROMPT, max_tokens=9).token_ids == WANTED

def hold_a_step(llm, generate):
    inside, leave, step = threading.Event(), threading.Event(), llm.engine.step
    llm.engine.step = lambda: (inside.set(), leave.wait(), step())[2]
    thread = threading.Thread(target=check, args=[generate])
    thread.start()
    inside.wait()
    return lambda: (leave.set(), thread.join())
"""


@pytest.fixture
def run(toy, make_llm, tmp_path):
    def lines(script):
        wanted = make_llm().generate(list(range(200)), max_tokens=9).token_ids
        done = subprocess.run(
            [sys.executable, "-c", f"{PREAMBLE}\nWANTED = {wanted}\n{script}", toy()],
            env=os.environ | {"TMPDIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""},
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=180,
        )
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        return done.stdout.splitlines()

    return lines


def test_one_stage(run):
    script = """
llm = tinyengine.LLM(MODEL, enable_prefix_caching=False)
check(llm.generate)
in_a_child(lambda: check(llm.generate))
in_a_child(lambda: check(tinyengine.LLM(MODEL).generate))

finish = hold_a_step(llm, llm.generate)
in_a_child(lambda: check(llm.generate), llm.close, lambda: check(tinyengine.LLM(MODEL).generate))
finish()

shortcut = lambda *args, **options: tinyengine.generate(*args, model=MODEL, **options)
check(shortcut)
finish = hold_a_step(tinyengine.shortcut._last[1], shortcut)
in_a_child(lambda: check(shortcut), tinyengine.release)
finish()
"""
    lines = run(script)
    assert "forked while another thread was stepping" in lines.pop(2)
    assert lines == ["done"] * 6


@pytest.mark.parametrize(
    ("imports", "runs", "threads"),
    [("torch, tinyengine", True, 2), ("torch", True, 1), ("os", False, 2)],
    ids=["tinyengine before the fork", "only PyTorch before it", "neither before it"],
)
def test_a_fork_after_plain_pytorch(toy, expected, imports, runs, threads):
    script = f"""
import os, signal, sys, {imports}
if {runs}:
    torch.ones(10**6).exp()
if pid := os.fork():
    sys.exit(os.waitpid(pid, 0)[1] != 0)
signal.alarm(120)
import tinyengine, torch
tokens = tinyengine.LLM(sys.argv[1], dtype="float64").generate(range(200), max_tokens=3).token_ids
print(tokens, torch.get_num_threads())
"""
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    env = os.environ | {"OMP_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": ""}
    command, root = [sys.executable, "-c", script, toy()], Path(__file__).parents[2]
    shown = subprocess.check_output(command, env=env, cwd=root, text=True)
    [wanted] = expected(toy(), [range(200)], SamplingParams(max_tokens=3))
    assert shown == f"{wanted} {threads}\n"


def test_a_pipeline(run, tmp_path):
    script = """
llm = tinyengine.LLM(MODEL, pipeline_parallel_size=2)
workers = llm.engine.runner.link.workers
check(llm.generate)
in_a_child()
in_a_child(llm.close)
in_a_child(lambda: check(llm.generate), lambda: check(llm.generate), llm.close)
assert os.path.isdir(workers.folder)
check(llm.generate)
assert llm.engine.runner.link.workers is workers

shortcut = lambda *a, **k: tinyengine.generate(*a, model=MODEL, pipeline_parallel_size=2, **k)
check(shortcut)
in_a_child(lambda: check(shortcut), tinyengine.release)
check(shortcut)
"""
    refusal = "a forked child cannot use its parent's pipeline; make a new LLM here"
    assert run(script) == ["done", refusal, refusal, "done", "done", "done"]
    assert not list(tmp_path.glob("tinyengine-*"))
