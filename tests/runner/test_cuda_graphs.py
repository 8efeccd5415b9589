"""`CudaStepGraphs`, on a CPU with a model of the driver, and on a GPU.

The model has the flaw of https://github.com/pytorch/pytorch/issues/193402: graphs share their
stream's workspace, and destroying any of them frees it. It says nothing else about CUDA.
"""

import contextlib
import gc
import itertools
import signal
from unittest.mock import Mock, create_autospec

import pytest
import torch

from tests.devices import CUDA
from tests.helpers import ids, random_prompts
from tinyengine import SamplingParams
from tinyengine.runner import cuda_graphs, graphs
from tinyengine.runner.recording import Recording

PARAMS = SamplingParams(max_tokens=4)
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CUDA)])


def model_the_driver(monkeypatch):
    workspaces = {}

    class Graph:
        stream = None

        def replay(self):
            assert workspaces.get(self.stream) is self.workspace, "an illegal memory access"
            self.recording.replay()

        def __del__(self):
            workspaces.pop(self.stream, None)

    @contextlib.contextmanager
    def capture(graph, pool, stream, mode):
        assert not gc.isenabled() and cuda_graphs._capturing.locked()
        graph.stream, graph.workspace = stream, workspaces.setdefault(stream, object())
        with Recording() as graph.recording:
            yield

    pool = itertools.cycle([Mock() for _ in range(32)])
    behaviour = {"graph": capture, "Stream": lambda *args, **options: next(pool)}
    behaviour |= dict.fromkeys(["stream", "device"], contextlib.nullcontext)
    behaviour |= dict.fromkeys(["current_stream", "graph_pool_handle"])
    for name, effect in behaviour.items():  # each call is held to PyTorch's signature
        fake = create_autospec(getattr(torch.cuda, name))
        fake.side_effect = effect
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)


@pytest.fixture
def new_llm(device, make_llm, monkeypatch):
    if device == "cpu":
        model_the_driver(monkeypatch)

    def make():
        options = {"kernels": "torch", "attention_backend": "torch", "graph_mode": "off"}
        llm = make_llm(device=device, dtype="float32", num_blocks=9, **options)
        runner = llm.engine.runner
        runner.graphs = cuda_graphs.CudaStepGraphs(runner.model.kernels, runner.backend, 4096)
        return llm

    return make


@pytest.fixture
def check(toy, expected):
    def run(llm, *batch_sizes):
        for size in batch_sizes:
            gc.collect()
            torch.cuda.empty_cache()  # so that a freed workspace is really gone
            prompts = random_prompts(*[5] * size)
            assert ids(llm.generate(prompts, PARAMS)) == expected(toy(), prompts, PARAMS)
        assert gc.isenabled()

    return run


def test_more_shapes_than_are_kept(new_llm, check, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    check(new_llm(), 1, 2, 4, 2, 4, 1)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_capture_that_is_cut_short(new_llm, check, error):
    llm, calls = new_llm(), itertools.count()
    run_layers = llm.engine.runner.model.run_layers

    def failing(*args):
        if next(calls) == 5:  # each call has a prefill, and each graph a warm-up and a capture
            if error is RuntimeError:
                raise error
            signal.raise_signal(signal.SIGINT)
        return run_layers(*args)

    llm.engine.runner.model.run_layers = failing
    check(llm, 1)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error) as kept:  # its traceback holds the graph
            check(llm, 2)
    finally:
        signal.signal(signal.SIGINT, previous)
    check(llm, 1)
    del kept
    check(llm, 1, 2)


def test_closing_an_engine_spares_another_whose_stream_comes_round(new_llm, check, device):
    first, second = new_llm(), new_llm()
    check(first, 1)
    for _ in range(31):
        torch.cuda.Stream(device, priority=-1)
    check(second, 1)
    first.close()
    check(second, 1)
