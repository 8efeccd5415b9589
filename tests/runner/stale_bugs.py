"""Bugs to plant. Each is harmless in eager mode, and goes stale in a graph."""

from tinyengine.attention import metadata as attention
from tinyengine.runner import mega_step


def rebinding(monkeypatch):
    """`positions = positions + 1` in place of `positions += 1`."""
    advance, old_tensors = attention.advance_metadata, []

    def planted(metadata, active):
        old_tensors.append(metadata.positions)  # or a CUDA graph would read freed memory
        object.__setattr__(metadata, "positions", metadata.positions.clone())
        advance(metadata, active)

    monkeypatch.setattr(attention, "advance_metadata", planted)
    monkeypatch.setattr(mega_step, "finish_step_for", lambda _: mega_step.finish_step)  # unfused


def host_counter(monkeypatch):
    """The step number is kept in a Python integer."""
    step, run_window, counter = mega_step.decode_step, mega_step.run_window, [0]

    def planted(window, *args):
        window.step.fill_(counter[0])
        counter[0] += 1
        step(window, *args)

    def run_from_zero(*args):
        counter[0] = 0
        steps_run = run_window(*args)
        counter[0] = 0
        return steps_run

    monkeypatch.setattr(mega_step, "decode_step", planted)
    monkeypatch.setattr(mega_step, "run_window", run_from_zero)
