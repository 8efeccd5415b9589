"""How an engine is watched: by `trace.record`, by the benchmarks, and by `torch.profiler`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from tinyengine.protocol import ModelRunnerOutput, SchedulerOutput
from tinyengine.runner.batch import RequestState
from tinyengine.runner.mega_step import RunStep, Window
from tinyengine.runner.mixed_step import MixedStep

PHASES = ("schedule", "prepare", "step", "readback", "update", "detokenize")


class Observer:
    """Add one to `engine.observers`, and the engine calls these methods as it works."""

    def phase(self, name: str) -> AbstractContextManager[object]:
        """Entered for each of the PHASES, apart from the steps of a window."""
        return nullcontext()

    def before_schedule(self) -> None: ...
    def after_schedule(self, plan: SchedulerOutput) -> None: ...
    def before_update(self, plan: SchedulerOutput, output: ModelRunnerOutput) -> None: ...
    def after_update(self, plan: SchedulerOutput, output: ModelRunnerOutput) -> None: ...
    def mixed_step(
        self, plan: SchedulerOutput, rows: list[RequestState], step: MixedStep
    ) -> None: ...

    def window(
        self, plan: SchedulerOutput, rows: list[RequestState], window: Window, step: RunStep
    ) -> AbstractContextManager[RunStep]:
        """Entered around a window's loop. It gives the step to run, which it may have wrapped."""
        return nullcontext(step)


class PhaseTimer(Observer):
    """An observer that enters `timer(name)` for each phase, and for each step of a window."""

    def __init__(self, timer: Callable[[str], AbstractContextManager[object]]) -> None:
        self.timer = timer

    def phase(self, name: str) -> AbstractContextManager[object]:
        return self.timer(name)

    def window(
        self, plan: SchedulerOutput, rows: list[RequestState], window: Window, step: RunStep
    ) -> AbstractContextManager[RunStep]:
        def timed_step() -> None:
            with self.timer("step"):
                step()

        return nullcontext(timed_step)


PROFILER = PhaseTimer(lambda name: torch.profiler.record_function(f"tinyengine.{name}"))


def with_profiler(observers: list[Observer]) -> list[Observer]:
    return [PROFILER, *observers] if torch.autograd._profiler_enabled() else observers


def phase(observers: list[Observer], name: str) -> AbstractContextManager[object]:
    """Mark a phase of the engine's work. With nobody watching, it costs next to nothing."""
    watching = with_profiler(observers)
    return _enter_all(watching, name) if watching else nullcontext()


@contextmanager
def _enter_all(observers: list[Observer], name: str) -> Iterator[None]:
    with ExitStack() as stack:
        for observer in observers:
            stack.enter_context(observer.phase(name))
        yield


@contextmanager
def observing(observers: list[Observer], observer: Observer) -> Iterator[None]:
    """Have `observer` watch for the length of a `with` block."""
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)
