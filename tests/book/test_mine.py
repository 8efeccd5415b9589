"""The reader's engine: the cells tagged `engine`, the hook that imports them, and the export."""

import ast
import importlib
import inspect
import json
import os
import random
import shutil
import subprocess
import sys
import traceback
from dataclasses import fields
from pathlib import Path

import pytest
import torch

from tests.toy_tokenizers import save_text_model
from tinyengine import SamplingParams, output_hash
from tinyengine.loading.checkpoint import open_checkpoint
from tinyengine.startup.builder import open_model

ROOT = Path(__file__).parents[2]
BOOK = ROOT / "book"
LIBRARIES = {"torch", "numpy", "safetensors", "tokenizers", "huggingface_hub", "numba", "triton"}
NO_PACKAGE = "import sys; sys.modules.update(tinyengine=None, support=None, transformers=None)\n"


@pytest.fixture(autouse=True)
def book_on_path(monkeypatch):
    monkeypatch.syspath_prepend(BOOK)


@pytest.fixture
def support():
    pytest.importorskip("ipywidgets")
    return importlib.import_module("support")


@pytest.fixture(scope="module")
def model(toy):
    return open_model(toy(), "cpu", "float64")


def chapter(number):
    return importlib.import_module(f"mine.ch{number:02}")


def python(*args, cwd):
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("number", range(1, 14))
def test_tagged_cells_keep_to_their_imports(number):
    mine = importlib.import_module("mine")
    cells = mine.engine_cells(mine.notebooks()[f"ch{number:02}"].read_bytes())
    assert cells
    earlier = {f"ch{n:02}" for n in range(1, number) if n != 9}
    for name in imports("".join(cells.values())):
        top, *rest = name.split(".")
        allowed = rest[0] in earlier if top == "mine" else top in LIBRARIES
        assert allowed or top in sys.stdlib_module_names, name


def test_each_chapter_runs_alone_without_the_package():
    numbers = [n for n in range(1, 14) if n != 9 or importlib.util.find_spec("triton")]
    program = f"""
for number in {numbers}:
    for name in [name for name in sys.modules if name.startswith("mine.")]:
        del sys.modules[name], vars(sys.modules["mine"])[name[5:]]
    __import__(f"mine.ch{{number:02}}")
"""
    result = python("-c", NO_PACKAGE + program, cwd=BOOK)
    assert result.returncode == 0, result.stderr


def test_source_and_tracebacks_lead_to_the_cell():
    assert inspect.getsource(chapter(3).Scheduler).startswith("class Scheduler(")
    assert inspect.getsource(chapter(3).accept).startswith("def accept(")
    with pytest.raises(IndexError) as caught:
        chapter(3).accept([1], [])
    frame = traceback.extract_tb(caught.tb)[-1]
    notebook, number = frame.filename.removesuffix("]").split(", cell [")
    cells = json.loads((BOOK / notebook).read_bytes())["cells"]
    cell = [cell for cell in cells if cell["cell_type"] == "code"][int(number) - 1]
    assert "choices[index]" in frame.line
    assert cell["source"][frame.lineno - 1].strip() == frame.line


def copy_with_a_bug(folder, right, wrong, git=True):
    """Returns the copy of the book, and the number of the cell of chapter 3 that has the bug."""
    book = shutil.copytree(BOOK, folder / "book", ignore=shutil.ignore_patterns("__pycache__"))
    commit = ["-c", "user.name=Reader", "-c", "user.email=reader@example.com", "commit", "-m", "."]
    for command in (["init"], ["add", "."], commit) if git else ():
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    (path,) = book.glob("03_*.ipynb")
    notebook = json.loads(path.read_bytes())
    code = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    ((number, cell),) = [
        (number, cell)
        for number, cell in enumerate(code, 1)
        if right in "".join(cell["source"]) and "engine" in cell["metadata"].get("tags", ())
    ]
    cell["source"] = [line.replace(right, wrong) for line in cell["source"]]
    path.write_text(json.dumps(notebook))
    return book, f"{path.name}, cell [{number}]"


@pytest.mark.parametrize("git", [True, False])
def test_a_bug_in_chapter_3_fails_chapter_8_and_is_named(tmp_path, support, git):
    right = "super().input_ids(entry) + entry.draft_token_ids"
    book, cell = copy_with_a_bug(tmp_path, right, right.replace(" + ", "[::-1] + "), git)
    program = """
from support import assert_reference, run_example, toy_model
from mine.ch08 import build_engine
assert_reference(run_example(build_engine(toy_model()))[0])
"""
    message = python("-c", program, cwd=book).stderr.partition("Mismatch: outputs[0][0] is")[2]
    assert cell in message and message.count("cell [") == 1
    assert "To restore it" in message
    if git:
        assert f"+        return {right}" in message and "git restore book/03_" in message


def test_in_a_notebook_a_chapter_that_cannot_be_imported_is_named(tmp_path, support):
    book, cell = copy_with_a_bug(tmp_path, "def accept(", "def accept((")
    program = """
from IPython import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("import support")
shell.run_cell("import mine.ch08")
"""
    result = python("-c", program, cwd=book)
    assert "SyntaxError" in result.stdout
    assert cell in result.stderr and "To restore it" in result.stderr


def test_the_export_gives_transformers_tokens_without_the_package(tmp_path, expected):
    folder, texts = save_text_model(tmp_path / "model", "byte_level"), ["one two", "three"]
    assert python(BOOK / "export.py", "out", cwd=tmp_path).returncode == 0
    program = NO_PACKAGE + "import main; main.main()"
    options = ["--model", folder, "--dtype", "float64", "--max-tokens", 20]
    result = python("-c", program, *texts, *options, cwd=tmp_path / "out")
    prompts = open_checkpoint(folder).load_tokenizer()(texts).input_ids
    wanted = output_hash(expected(folder, prompts, SamplingParams(max_tokens=20)))
    assert result.stdout.endswith(f"Hash: {wanted}\n"), result.stderr


def test_the_export_overwrites_only_what_it_wrote(tmp_path):
    def export(name):
        return python(BOOK / "export.py", name, cwd=tmp_path)

    assert export("out").returncode == export("out").returncode == 0
    (tmp_path / "out/main.py").write_text("mine")
    assert "has changes of yours" in export("out").stderr
    assert (tmp_path / "out/main.py").read_text() == "mine"
    assert "not an earlier export" in export(".").stderr
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def workload(seed, toy, expected):
    """Prompts that share prefixes, with stop tokens that do turn up, and tight options."""
    rng = random.Random(seed)
    stem = rng.choices(range(200), k=12)
    prompts = [
        stem[: rng.randint(0, 12)] + rng.choices(range(200), k=rng.randint(1, 4)) for _ in range(5)
    ]
    outputs = expected(toy(), prompts, SamplingParams(max_tokens=24))
    params, wanted = [], []
    for prompt, output in zip(prompts, outputs, strict=True):
        # Some prompts go on into their own output, so that there is something to draft from.
        start = rng.choice([0, 0, 8])
        prompt += output[:start]
        output = output[start : rng.randint(start + 1, 24)]
        stops = tuple(rng.choices(output, k=rng.choice([0, 0, 1, 2])))
        params.append(chapter(11).SamplingParams(len(output), stops))
        wanted.append(output[: min((output.index(s) + 1 for s in stops), default=None)])
    block_size = rng.choice([1, 2, 3, 4, 16])
    longest = max(len(p) + q.max_tokens for p, q in zip(prompts, params, strict=True))
    is_async = rng.random() < 0.5
    options = {
        "max_num_batched_tokens": rng.choice([1, 3, 8, 64, 64]),
        "max_num_seqs": rng.choice([1, 3, 8, 8]),
        "max_plans_in_flight": rng.choice([1, 1, 2, 3]),
        "num_speculative_tokens": 0 if is_async else rng.choice([0, 3, 3]),
        "block_size": block_size,
        "num_blocks": -(-longest // block_size) + rng.choice([0, 1, 3, 40]),
        "enable_prefix_caching": rng.random() < 0.7,
        "mega_step_size": rng.choice([1, 2, 5, 16]),
        "async_scheduling": is_async,
    }
    return prompts, params, options, wanted


def build(number, model, options):
    known = {field.name for field in fields(chapter(number).Config)}
    return chapter(number).build_engine(model, **{k: v for k, v in options.items() if k in known})


@pytest.mark.parametrize("number", [1, 2, 3, 4, 5, 6, 7, 8, 13])
def test_any_schedule_gives_transformers_tokens(number, model, toy, expected):
    model = chapter(10).Llama(toy(), torch.float64) if number > 10 else model
    for seed in range(int(os.environ.get("SEEDS", 30)) if number >= 8 else 6):
        prompts, params, options, wanted = workload(seed, toy, expected)
        engine = build(number, model, options)
        if number == 8:
            engine.runner.__class__ = chapter(8).CheckedRunner
        assert engine.generate(prompts, params) == wanted, (seed, options)
        if number >= 4:
            assert sorted(engine.scheduler.pool.free) == [*range(1, options["num_blocks"] + 1)]


def test_no_schedule_changes_a_seeds_tokens(model, toy, expected):
    for seed in range(12):
        prompts, _, options, _ = workload(seed, toy, expected)
        options["num_blocks"] += 8
        params = [chapter(11).SamplingParams(8, (), 2.0 * (n > 0), 0.9, n) for n in range(5)]
        alone = chapter(11).build_engine(model, max_num_seqs=1, mega_step_size=1)
        wanted = alone.generate(prompts, params)
        assert build(13, model, options).generate(prompts, params) == wanted, (seed, options)
        greedy = expected(toy(), prompts, SamplingParams(max_tokens=8))
        assert wanted[0] == greedy[0] and wanted != greedy


def test_the_sampler_draws_from_the_kept_tokens_softmax():
    count, probs = 20_000, torch.tensor([0.15, 0.5, 0.05, 0.3])
    ones, index = torch.ones(count), torch.arange(count)
    logits = 2 * probs.log().expand(count, 4)
    tokens = chapter(11).sample(logits, index % 100, 2 * ones, 0.9 * ones, index // 100)
    wanted = torch.tensor([0.15, 0.5, 0, 0.3]) / 0.95
    torch.testing.assert_close(tokens.bincount() / count, wanted, atol=0.012, rtol=0)


def test_the_window_check_sees_a_stray_write(model):
    engine = chapter(8).build_engine(model)
    engine.runner.__class__ = chapter(8).CheckedRunner
    engine.runner.apply_delta = lambda w: [
        t.add_(1) for t in (w.positions, w.seq_lens, w.slot_mapping)
    ]
    with pytest.raises(AssertionError, match="step 2 of the window, request 0: slot_mapping"):
        engine.generate([[1, 2, 3]] * 2, [chapter(1).SamplingParams(8)] * 2)


@pytest.mark.parametrize("is_async", [False, True])
def test_requests_can_arrive_and_leave_at_any_time(is_async, model, toy, expected):
    prompts, params, options, wanted = workload(0, toy, expected)
    options |= {"async_scheduling": is_async, "num_speculative_tokens": 0, "max_plans_in_flight": 2}
    engine = build(13, model, options)
    leaver = engine.scheduler.add_request([7] * 9, chapter(11).SamplingParams(8))
    engine.step()
    engine.scheduler.abort(leaver.request_id)
    arrivals = [(0.002 * n, *pair) for n, pair in enumerate(zip(prompts, params, strict=True))]
    timings = chapter(13).serve(engine, arrivals)
    assert [request.output for request in timings] == wanted
    assert [len(timing.token_times) for timing in timings.values()] == [*map(len, wanted)]
    assert leaver.finish_reason is None and len(engine.scheduler.pool.free) == options["num_blocks"]


@pytest.mark.parametrize("number", [1, 3, 5, 6, 7, 13])
def test_the_packages_figures_draw_the_readers_trace(number, support, model):
    from tinyengine import viz

    outputs, run = support.run_example(chapter(number).build_engine(model))
    assert outputs == support.reference_tokens()
    assert "6 of A, 3 of B, 9 of C" in viz.step_grid(run).alt
    assert "positions [6, 3, 9]" in viz.flat_batch(run, 1).alt
    assert "A 6 of 7" in viz.token_tape(run, 0, "after_update").alt
    if number >= 5:
        assert "A [1, 2], B [3], C [4, 5, 6]" in viz.pool_map(run, 0).alt
    if number >= 7:
        frames = " ".join(viz.window_step(run, step).alt for step in (2, 6, 16))
        assert "block edge" in frames and "stop token" in frames and "differs" not in frames


def test_the_scoreboard_shows_what_each_chapter_buys(support):
    rows = support.scoreboard(7, chapter(7).build_engine).rows
    assert rows[4].cache_slots < rows[3].cache_slots
    assert rows[5].tokens_computed < rows[4].tokens_computed
    assert rows[1].readbacks == rows[1].plans and rows[6].readbacks < rows[5].readbacks
    assert 4 * rows[7].plans < rows[6].plans
