"""Where a run's time went, as it was measured."""

from collections import defaultdict

from matplotlib.figure import Figure

from tinyengine.runner.observer import PHASES
from tinyengine.trace import Run
from tinyengine.viz.style import COLOURS, picture, subplots


@picture
def timeline(run: Run, start_ms: float = 0, end_ms: float | None = None) -> tuple[Figure, str]:
    """A lane for each of the host's phases, and one for the device. Time 0 is the first phase."""
    if not run.spans:
        raise ValueError("this run has no spans: generate inside the `with`, and draw after it")
    origin = min(span.start for span in run.spans)
    if end_ms is None:
        end_ms = 1e3 * (max(span.end for span in run.spans) - origin)
    lanes: dict[tuple[bool, int], list[tuple[float, float]]] = defaultdict(list)
    for span in run.spans:
        left = max(1e3 * (span.start - origin), start_ms)
        if (width := min(1e3 * (span.end - origin), end_ms) - left) > 0:
            lanes[span.on_device, PHASES.index(span.phase)].append((left, width))
    if not lanes:
        raise ValueError(f"nothing ran between start_ms={start_ms} and end_ms={end_ms:.1f}")

    figure, ax = subplots(8.6, 1.1 + 0.36 * len(lanes))
    labels, totals = [], {False: 0.0, True: 0.0}
    for y, ((on_device, phase), bars) in enumerate(sorted(lanes.items())):
        # An edge keeps a short span visible; a white one tells back-to-back steps apart.
        is_packed = on_device and min(width for _, width in bars) > (end_ms - start_ms) / 400
        edge = "white" if is_packed else COLOURS[phase]
        ax.broken_barh(bars, (y - 0.4, 0.8), facecolor=COLOURS[phase], edgecolor=edge, lw=0.5)
        total = sum(width for _, width in bars)
        totals[on_device] += total
        labels.append(f"{'device' if on_device else 'host'}: {PHASES[phase]}, {total:.2f} ms")
    ax.set_yticks(range(len(lanes)), labels)
    ax.set(xlim=(start_ms, end_ms), ylim=(len(lanes) - 0.4, -0.6))
    ax.set_xlabel("ms" + "; the gaps include the trace's own work" * bool(run.steps))
    title = (
        f"Host {totals[False]:.1f} ms and device {totals[True]:.1f} ms, of {end_ms - start_ms:.1f}"
    )
    if not any(span.on_device for span in run.spans):
        title = f"{end_ms - start_ms:.1f} ms on the host. The steps ran out of its sight"
    ax.set_title(title)
    return figure, f"A timeline. {title}. {'; '.join(labels)}."
