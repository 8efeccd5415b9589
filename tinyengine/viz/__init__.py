"""Figures and widgets, drawn from a `tinyengine.trace` record. They need the `book` extra."""

from tinyengine.viz.explorer import Explorer, slider
from tinyengine.viz.figures import flat_batch, pool_map, step_grid, token_tape
from tinyengine.viz.phases import timeline
from tinyengine.viz.style import Picture, picture
from tinyengine.viz.window import window_scrubber, window_step

__all__ = [
    "Explorer",
    "Picture",
    "flat_batch",
    "picture",
    "pool_map",
    "slider",
    "step_grid",
    "timeline",
    "token_tape",
    "window_scrubber",
    "window_step",
]
