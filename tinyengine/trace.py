"""A record of a run: every plan, counter, block and piece of attention metadata.

`record` adds an observer to the engine, so an engine that is not being recorded pays nothing.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tinyengine.attention.metadata import AttentionMetadata
from tinyengine.config import check_type
from tinyengine.engine import Engine
from tinyengine.llm import LLM
from tinyengine.protocol import NO_TOKEN, ModelRunnerOutput, SchedulerOutput
from tinyengine.runner.batch import RequestState
from tinyengine.runner.mega_step import RunStep, Window
from tinyengine.runner.mixed_step import MixedStep
from tinyengine.runner.observer import Observer, PhaseTimer, observing
from tinyengine.scheduler.request import Request

__all__ = ["Forward", "RequestSnapshot", "Run", "Snapshot", "Span", "Step", "record"]


@dataclass(frozen=True)
class RequestSnapshot:
    """One request at one moment."""

    token_ids: list[int]  # the prompt, then the output
    num_prompt_tokens: int
    num_computed_tokens: int
    block_ids: list[int]
    status: str  # "waiting", "running", "aborted", or the reason why it finished


@dataclass(frozen=True)
class Snapshot:
    """The scheduler at one moment."""

    requests: dict[int, RequestSnapshot]
    free_blocks: list[int]  # in the order that they will be handed out
    cached_blocks: list[int]  # those that the prefix cache can find, held or not


@dataclass(frozen=True)
class Forward:
    """The input of one forward pass, as lists. Rows that pad a graph's batch are left out."""

    request_ids: list[int]  # by row, which need not be the plan's order
    input_ids: list[int]
    positions: list[int]
    slot_mapping: list[int]
    query_start_loc: list[int]
    seq_lens: list[int]
    block_table: list[list[int]]

    # Only in a window.
    active: list[bool] | None = None
    sampled: list[int | None] | None = None  # None for a row that had ended
    after: "Forward | None" = None  # the same tensors, once the delta has been applied


@dataclass
class Step:
    """One plan, from `schedule` to `update_from_output`. The last three are None in flight."""

    plan: SchedulerOutput
    before_schedule: Snapshot
    after_schedule: Snapshot
    forwards: list[Forward] = field(default_factory=list)  # empty if they ran in other processes
    output: ModelRunnerOutput | None = None
    before_update: Snapshot | None = None
    after_update: Snapshot | None = None


@dataclass(frozen=True)
class Span:
    """One phase, in seconds since the recording began."""

    phase: str  # schedule, prepare, step, readback, update or detokenize
    start: float
    end: float
    on_device: bool  # on a GPU a step has two spans: the host's launch, and the device's work


@dataclass(repr=False)
class Run:
    """Everything that `record` saw."""

    block_size: int
    num_blocks: int
    steps: list[Step] = field(default_factory=list)  # a plan with nothing in it is not a step
    events: list[tuple[str, int]] = field(default_factory=list)  # "schedule" or "update", step
    names: dict[int, str] = field(default_factory=dict)  # request id -> A, B, ... by arrival
    spans: list[Span] = field(default_factory=list, compare=False)  # once the recording has ended

    def __repr__(self) -> str:
        if self.spans and not self.steps:
            return f"<Run of {len(self.spans)} timed spans>"
        return f"<Run of {len(self.names)} requests in {len(self.steps)} steps>"


@contextmanager
def record(llm: LLM | Engine, *, timing_only: bool = False) -> Iterator[Run]:
    """Record what an `LLM`, or an `Engine`, does inside the `with` block.

    That reads the tensors back at every step, which is slow. `timing_only` records just `spans`.
    """
    engine = llm.engine if isinstance(llm, LLM) else llm
    if not isinstance(engine, Engine):
        raise TypeError(f"record takes an LLM or an Engine, not {type(llm).__name__}")
    check_type("timing_only", timing_only, bool)
    recorder, stopwatch = _Recorder(engine), Stopwatch(engine.runner.device)
    with ExitStack() as stack:
        stack.callback(lambda: recorder.run.spans.extend(stopwatch.spans()))
        # The stopwatch comes first, so that the recorder's own work falls between the spans.
        stack.enter_context(observing(engine.observers, PhaseTimer(stopwatch.measure)))
        if not timing_only:
            stack.enter_context(observing(engine.observers, recorder))
        yield recorder.run


class _Recorder(Observer):
    def __init__(self, engine: Engine) -> None:
        self.scheduler = scheduler = engine.scheduler
        self.run = Run(scheduler.pool.block_size, scheduler.pool.num_blocks)
        self.requests: dict[int, Request] = {}  # the scheduler forgets those that have ended
        # id(plan) -> the index of its step. A plan from before the recording began has none.
        self.indices: dict[int, int] = {}
        self.before: Snapshot | None = None

    def before_schedule(self) -> None:
        self.before = self.snapshot()

    def after_schedule(self, plan: SchedulerOutput) -> None:
        if self.before:
            index = self.indices[id(plan)] = len(self.run.steps)
            self.run.steps.append(Step(plan, self.before, self.snapshot()))
            self.run.events.append(("schedule", index))

    def before_update(self, plan: SchedulerOutput, output: ModelRunnerOutput) -> None:
        if step := self._step(plan):
            step.output, step.before_update = output, self.snapshot()

    def after_update(self, plan: SchedulerOutput, output: ModelRunnerOutput) -> None:
        if step := self._step(plan):
            step.after_update = self.snapshot()
            self.run.events.append(("update", self.indices[id(plan)]))

    def mixed_step(self, plan: SchedulerOutput, rows: list[RequestState], step: MixedStep) -> None:
        if recorded := self._step(plan):
            recorded.forwards.append(_read(rows, step.input_ids, step.metadata))

    def window(
        self, plan: SchedulerOutput, rows: list[RequestState], window: Window, step: RunStep
    ) -> AbstractContextManager[RunStep]:
        """A replay runs no Python, so the window is read before and after each step."""
        if not (recorded := self._step(plan)):
            return nullcontext(step)

        def read() -> Forward:
            active = window.active[: len(rows)].tolist()
            return replace(_read(rows, window.input_ids, window.metadata), active=active)

        def recorded_step() -> None:
            before, index = read(), int(window.step)
            step()
            tokens = window.tokens[index, : len(rows)].tolist()
            sampled = [None if token == NO_TOKEN else token for token in tokens]
            recorded.forwards.append(replace(before, sampled=sampled, after=read()))

        return nullcontext(recorded_step)

    def _step(self, plan: SchedulerOutput) -> Step | None:
        return self.run.steps[self.indices[id(plan)]] if id(plan) in self.indices else None

    def snapshot(self) -> Snapshot:
        scheduler, names = self.scheduler, self.run.names
        self.requests |= scheduler.requests
        running = {request.request_id for request in scheduler.running}
        requests = {}
        for request_id, request in self.requests.items():
            names.setdefault(request_id, request_name(len(names)))
            status = "running" if request_id in running else "waiting"
            if request_id not in scheduler.requests:
                status = request.finish_reason or "aborted"
            requests[request_id] = RequestSnapshot(
                token_ids=list(request.token_ids),
                num_prompt_tokens=request.max_len - request.params.max_tokens,
                num_computed_tokens=request.num_computed_tokens,
                block_ids=list(request.block_ids),
                status=status,
            )
        return Snapshot(requests, list(scheduler.pool.free), sorted(scheduler.pool.hash_by_block))


def _read(rows: list[RequestState], input_ids: Tensor, metadata: AttentionMetadata) -> Forward:
    num_rows = len(rows)
    num_tokens = sum(metadata.query_lens[:num_rows])
    return Forward(
        request_ids=[request.request_id for request in rows],
        input_ids=input_ids[:num_tokens].tolist(),
        positions=metadata.positions[:num_tokens].tolist(),
        slot_mapping=metadata.slot_mapping[:num_tokens].tolist(),
        query_start_loc=metadata.query_start_loc[: num_rows + 1].tolist(),
        seq_lens=metadata.seq_lens[:num_rows].tolist(),
        block_table=metadata.block_table[:num_rows].tolist(),
    )


class Stopwatch:
    """Measures spans on the host's clock, and on a GPU's without a host-device sync."""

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


def request_name(index: int) -> str:
    """A to Z, then A1 to Z1, and so on."""
    lap, letter = divmod(index, 26)
    return chr(ord("A") + letter) + (str(lap) if lap else "")
