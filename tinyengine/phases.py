"""The six phases of the engine's work, for `torch.profiler` and for a trace's timeline."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tinyengine.observe import around
from tinyengine.runner.batch import PersistentBatch
from tinyengine.runner.model_runner import ModelRunner

PHASES = ("schedule", "prepare", "step", "readback", "update", "detokenize")
Enter = Callable[[str], AbstractContextManager[Any]]  # takes a phase's name


@contextmanager
def watch_phases(engine: Any, dispatcher: Any, enter: Enter) -> Iterator[None]:
    """Run each phase inside `with enter(name)`. An engine that is stepped by hand has no text."""

    def phase(name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with enter(name):
            return method(*args, **kwargs)

    def prepare_window(method: Callable[..., Any], *args: Any) -> Any:
        window, step = phase("prepare", method, *args)
        return window, partial(phase, "step", step)  # from outside, so a replay stays a replay

    scheduler, runner = engine.scheduler, engine.runner
    points = [(scheduler, "schedule", "schedule"), (scheduler, "update_from_output", "update")]
    if dispatcher:
        points.append((dispatcher, "detokenize", "detokenize"))
    with ExitStack() as stack:
        if isinstance(runner, ModelRunner):
            stack.enter_context(around(runner, "_prepare_window", prepare_window))
            points += [(runner, "_prepare_step", "prepare"), (runner, "_run_step", "step")]
            points.append((runner, "_read_back", "readback"))
            if isinstance(
                batch := getattr(runner, "batch", None), PersistentBatch
            ):  # or a reader's
                points.append((batch, "update", "prepare"))
        elif hasattr(type(runner), "max_plans_in_flight"):  # its steps run in other processes
            points += [(runner, "launch", "prepare"), (runner, "collect", "readback")]
        else:
            points.append((runner, "execute", "step"))
        for owner, method, name in points:
            stack.enter_context(around(owner, method, partial(phase, name)))
        yield


def profiler_range(phase: str) -> AbstractContextManager[Any]:
    return torch.profiler.record_function(f"tinyengine.{phase}")


@dataclass(frozen=True)
class Span:
    """One phase, in seconds since the recording began."""

    phase: str  # one of PHASES
    start: float
    end: float
    on_device: bool  # on a GPU a step has two spans: the host's launch, and the device's work


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.marks: list[tuple[str, Any, Any, bool]] = []
        if self.stream:
            self.stream.synchronize()  # so that both clocks start together
        self.origins = {on_device: self._now(on_device) for on_device in (True, False)}

    @contextmanager
    def measure(self, phase: str) -> Iterator[None]:
        clocks = [False, True] if phase == "step" and self.stream else [phase == "step"]
        starts = list(map(self._now, clocks))
        yield
        for on_device, start in zip(clocks, starts, strict=True):
            self.marks.append((phase, start, self._now(on_device), on_device))

    def spans(self) -> list[Span]:
        if self.stream:
            self.stream.synchronize()
        return [
            Span(phase, self._seconds(start, on_device), self._seconds(end, on_device), on_device)
            for phase, start, end, on_device in self.marks
        ]

    def _now(self, on_device: bool) -> Any:
        """A GPU notes the time when its queue gets that far, so the host does not wait for it."""
        if on_device and self.stream:
            return self.stream.record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()

    def _seconds(self, mark: Any, on_device: bool) -> float:
        origin = self.origins[on_device]
        return mark - origin if isinstance(mark, float) else origin.elapsed_time(mark) / 1e3
