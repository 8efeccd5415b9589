import io

import numpy
import pytest

from tinyengine import SamplingParams, trace
from tinyengine.runner import mega_step

ipywidgets = pytest.importorskip("ipywidgets")
viz = pytest.importorskip("tinyengine.viz")
Image = pytest.importorskip("PIL.Image")

FINISH_STEP = mega_step.finish_step


@pytest.fixture
def make_run(make_llm):
    def make(**options):
        llm = make_llm(block_size=4, num_blocks=19, **options)
        params = [SamplingParams(max_tokens=n) for n in (8, 3)]
        with trace.record(llm) as run:
            llm.generate([[1, 2, 3, 4, 5, 6], [7, 8, 9]], params, use_tqdm=False)
        return run

    return make


def test_figures_show_the_run(make_run):
    run = make_run()
    for picture, words in (
        (viz.step_grid(run), "6 of A, 3 of B"),
        (viz.token_tape(run, 1), "A 13 of 7, B 5 of 4"),  # the counter runs ahead of the window
        (viz.pool_map(run, 0), "A [1, 2], B [3]"),
        (viz.flat_batch(run, 0, token=7), "input_ids 5, positions 4, block 2, slot_mapping 8"),
    ):
        assert words in picture.alt
        assert len(picture.png) < 40_000
        assert Image.open(io.BytesIO(picture.png)).convert("RGB").getpixel((0, 0)) == (255,) * 3


@pytest.mark.parametrize("graph_mode", ["off", "replay"])
def test_the_scrubber_crosses_a_block_edge_and_an_ending(make_run, graph_mode):
    scrubber = viz.window_scrubber(make_run(graph_mode=graph_mode))
    first = scrubber.picture
    scrubber.controls["window_step"].value = 2
    assert scrubber.picture.png != first.png
    assert "A: position 7 to 8, slot 11 to 16, block edge" in scrubber.view.value
    assert "to 0, hits its limit" in scrubber.view.value


def test_the_rebuild_exposes_a_wrong_delta(make_run, monkeypatch):
    def add_one(metadata, active):
        for tensor in (metadata.positions, metadata.seq_lens, metadata.slot_mapping):
            tensor.add_(active)

    monkeypatch.setattr("tinyengine.attention.metadata.advance_metadata", add_one)
    alt = viz.window_step(make_run(), 2).alt
    assert "slot 11 to 12, differs from the rebuild in slot_mapping" in alt


def test_text_stays_text(make_run):
    run, text = make_run(), '"><script>alert(1)</script> $x$ $\\frac{$ {} 漢'
    explorer = viz.Explorer(lambda title: viz.step_grid(run, title), title=ipywidgets.Text(text))
    data, metadata = explorer._repr_mimebundle_()
    assert set(data) == {"application/vnd.jupyter.widget-view+json", "image/png", "text/plain"}
    assert text in data["text/plain"] and text in metadata["image/png"]["alt"]
    assert "<script>" not in explorer.view.value and "&quot;&gt;&lt;script" in explorer.view.value


def test_an_error_replaces_the_picture(make_run):
    run = make_run()
    explorer = viz.Explorer(lambda step: viz.pool_map(run, step), step=viz.slider(0, 9))
    with pytest.raises(ValueError, match="step must be between"):
        explorer.controls["step"].value = 9
    assert explorer.view.value.startswith("<pre>ValueError")


def test_bad_arguments_name_the_cause(make_run):
    run = make_run()
    with pytest.raises(ValueError, match="no steps"):
        viz.step_grid(trace.Run(4, 4))
    with pytest.raises(ValueError, match="not a window"):
        viz.window_scrubber(run, step=0)
    with pytest.raises(ValueError, match="moment must be"):
        viz.token_tape(run, 0, "later")


def test_a_slider_ends_with_the_data():
    def draw(size, at):
        return viz.Picture(b"", "abcdef"[:size][at], 1)

    at = viz.slider(0, lambda size: size - 1, 9)
    explorer = viz.Explorer(draw, size=viz.slider(1, 6, 4), at=at)
    assert (at.max, explorer.picture.alt) == (3, "d")
    explorer.controls["size"].value = 2
    assert (at.max, explorer.picture.alt) == (1, "b")
    explorer.controls["size"].value = 6
    assert (at.max, explorer.picture.alt) == (5, "b")
    with pytest.raises(ValueError, match="'size', which is not a control before it"):
        viz.Explorer(draw, at=viz.slider(0, lambda size: size), size=viz.slider(1, 6))


@pytest.mark.parametrize(
    "control", [viz.slider(5, 27, step=10), ipywidgets.SelectionSlider(options=[5, 15, 25])]
)
def test_the_buttons_stop_at_the_ends_and_play_starts_again(control):
    from tinyengine.viz.stepper import Stepper

    stepper, values = Stepper(control), []
    for by, wrap in [(-1, False), (1, False), (1, False), (1, False), (1, True)]:
        stepper._move(stepper, {"by": by, "wrap": wrap}, [])
        values.append(control.value)
    assert values == [5, 15, 25, 25, 5]


def ends_a_step_late(window, tokens):
    window.max_lens.add_(1)
    FINISH_STEP(window, tokens)
    window.max_lens.sub_(1)


def keeps_a_frozen_rows_slot(window, tokens):
    slots = window.metadata.slot_mapping.clone()
    FINISH_STEP(window, tokens)
    window.metadata.slot_mapping[~window.active] = slots[~window.active]


def adds_one_to_the_first_slot(window, tokens):
    slots = window.metadata.slot_mapping + 1
    FINISH_STEP(window, tokens)
    window.metadata.slot_mapping[0] = slots[0]


@pytest.mark.parametrize(
    ("finish_step", "words"),
    [
        (FINISH_STEP, None),
        (ends_a_step_late, "stray write (ran past its end: wrote slot"),
        (keeps_a_frozen_rows_slot, "stray write (frozen, but wrote slot"),
        (adds_one_to_the_first_slot, "stray write (wrote slot 12, not 16)"),
    ],
)
def test_a_stray_write_is_marked_in_its_own_frame(make_run, monkeypatch, finish_step, words):
    """In the window, B runs two steps, and A's third is the first in a new block."""
    monkeypatch.setattr(mega_step, "finish_step", finish_step)
    run = make_run(graph_mode="off")
    second, third = (viz.window_step(run, number) for number in (2, 3))
    assert "stray" not in second.alt
    assert words in third.alt if words else "stray" not in third.alt
    pixels = numpy.asarray(Image.open(io.BytesIO(third.png)).convert("RGB"))
    cache_panel = pixels[len(pixels) * 6 // 10 :]
    assert (abs(cache_panel - (196, 62, 0)).max(axis=2) < 24).any() == bool(words)
