"""A record of a run: every plan, counter, block and piece of attention metadata.

`record` watches the live scheduler and runner through `observe.py`, so an engine that is not
being recorded pays nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tinyengine.attention.metadata import AttentionMetadata
from tinyengine.config import check_type
from tinyengine.observe import around
from tinyengine.phases import Span, Stopwatch, watch_phases
from tinyengine.protocol import NO_TOKEN, ModelRunnerOutput, SchedulerOutput
from tinyengine.runner.mega_step import Window
from tinyengine.runner.model_runner import ModelRunner
from tinyengine.runner.overlap import OverlapRunner

__all__ = ["Forward", "RequestSnapshot", "Run", "Snapshot", "Span", "Step", "record"]


@dataclass(frozen=True)
class RequestSnapshot:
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


@dataclass(repr=False)
class Run:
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
def record(llm: Any, *, timing_only: bool = False) -> Iterator[Run]:
    """Record what an `LLM`, or an `Engine`, does inside the `with` block.

    That reads the tensors back at every step, which is slow. `timing_only` records just `spans`.
    """
    engine = getattr(llm, "engine", llm)
    if not hasattr(engine, "scheduler"):
        raise TypeError(f"record takes an LLM or an Engine, not {type(llm).__name__}")
    check_type("timing_only", timing_only, bool)
    recorder = _Recorder(engine.scheduler)
    stopwatch = Stopwatch(torch.device(getattr(engine.runner, "device", "cpu")))
    with ExitStack() as stack:
        stack.callback(lambda: recorder.run.spans.extend(stopwatch.spans()))
        # The stopwatch goes on first, so that the recorder's own work falls between the spans.
        dispatcher = getattr(llm, "dispatcher", None)
        stack.enter_context(watch_phases(engine, dispatcher, stopwatch.measure))
        for point in [] if timing_only else recorder.points(engine.runner):
            stack.enter_context(around(*point))
        yield recorder.run


class _Recorder:
    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.run = Run(scheduler.pool.block_size, scheduler.pool.num_blocks)
        self.requests: dict[int, Any] = {}  # the scheduler forgets those that have ended
        self.in_flight: dict[int, int] = {}  # id(plan) -> index of its step
        self.forwards: list[Forward] = []  # of the plan that is being executed
        self.rows: list[int] = []
        self.muted = False

    def points(self, runner: Any) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
        yield self.scheduler, "schedule", self.schedule
        yield self.scheduler, "update_from_output", self.update
        if isinstance(runner, ModelRunner):  # the tensors of any other are out of sight
            yield runner, "execute", self.execute
            yield runner, "_prepare_step", self.note_rows
            yield runner, "_prepare_window", self.prepare_window
            yield runner, "forward", self.forward
            # For a subclass with a window loop of its own.
            yield runner, "execute_window", self.note_rows
            yield runner, "decode_step", self.window_step
        if isinstance(runner, OverlapRunner):
            yield runner, "_start", self.execute

    def schedule(self, schedule: Callable[[], SchedulerOutput]) -> SchedulerOutput:
        before = self.snapshot()
        plan = schedule()
        if plan.scheduled:
            index = self.in_flight[id(plan)] = len(self.run.steps)
            self.run.steps.append(Step(plan, before, self.snapshot()))
            self.run.events.append(("schedule", index))
        return plan

    def update(self, update: Any, plan: SchedulerOutput, output: ModelRunnerOutput) -> Any:
        index = self.in_flight.pop(id(plan), None)
        if index is None:  # it was planned before the recording began
            return update(plan, output)
        step = self.run.steps[index]
        step.output, step.before_update = output, self.snapshot()
        updates = update(plan, output)
        step.after_update = self.snapshot()
        self.run.events.append(("update", index))
        return updates

    def execute(self, execute: Any, plan: SchedulerOutput) -> Any:
        index = self.in_flight.get(id(plan))
        self.forwards = [] if index is None else self.run.steps[index].forwards
        self.rows = [entry.request_id for entry in plan.scheduled]
        return execute(plan)

    def note_rows(self, execute: Any, requests: list[Any], *args: Any, **kwargs: Any) -> Any:
        self.rows = [request.request_id for request in requests]
        return execute(requests, *args, **kwargs)

    def forward(self, forward: Any, input_ids: Tensor, metadata: AttentionMetadata) -> Any:
        if not self.muted:
            self.forwards.append(self.read(input_ids, metadata))
        return forward(input_ids, metadata)

    def window_step(self, step: Callable[[Window], None], window: Window) -> None:
        if self.muted:
            step(window)
            return
        before, index = self.read_window(window), int(window.step)
        with self.mute():
            step(window)
        tokens = window.tokens[index, : len(self.rows)].tolist()
        sampled = [None if token == NO_TOKEN else token for token in tokens]
        self.forwards.append(replace(before, sampled=sampled, after=self.read_window(window)))

    def prepare_window(self, prepare: Any, *args: Any) -> tuple[Window, Any]:
        """A replay runs no Python, so the window is read around each step."""
        with self.mute():  # warm-up and capture are not part of the run, and may read nothing
            window, step = self.note_rows(prepare, *args)
        return window, partial(self.window_step, lambda _: step(), window)

    @contextmanager
    def mute(self) -> Iterator[None]:
        was_muted, self.muted = self.muted, True
        try:
            yield
        finally:
            self.muted = was_muted

    def read(self, input_ids: Tensor, metadata: AttentionMetadata) -> Forward:
        num_rows = len(self.rows)
        num_tokens = sum(metadata.query_lens[:num_rows])
        return Forward(
            request_ids=self.rows,
            input_ids=input_ids[:num_tokens].tolist(),
            positions=metadata.positions[:num_tokens].tolist(),
            slot_mapping=metadata.slot_mapping[:num_tokens].tolist(),
            query_start_loc=metadata.query_start_loc[: num_rows + 1].tolist(),
            seq_lens=metadata.seq_lens[:num_rows].tolist(),
            block_table=metadata.block_table[:num_rows].tolist(),
        )

    def read_window(self, window: Window) -> Forward:
        active = window.active[: len(self.rows)].tolist()
        return replace(self.read(window.input_ids, window.metadata), active=active)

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


def request_name(index: int) -> str:
    """A to Z, then A1 to Z1, and so on."""
    lap, letter = divmod(index, 26)
    return chr(ord("A") + letter) + (str(lap) if lap else "")
