"""The names on the API page of the last release are where they were, and so are its flags."""

import importlib

import pytest

from tinyengine.cli.main import parse

NAMES = {
    "": "LLM Completion SamplingParams generate output_hash release trace",
    ".attention.metadata": "AttentionMetadata advance_metadata build_metadata",
    ".engine": "Engine",
    ".models.toy": "save_toy_model",
    ".protocol": "ModelRunnerOutput NewRequest SCRATCH_BLOCK ScheduledRequest SchedulerOutput",
    ".runner.model_runner": "ModelRunner",
    ".scheduler.request": "Request RequestUpdate",
    ".scheduler.scheduler": "Scheduler",
    ".startup.builder": "open_model",
    ".trace": "Forward RequestSnapshot Run Snapshot Span Step record",
    ".viz": "Explorer Picture flat_batch picture pool_map slider step_grid timeline token_tape "
    "window_scrubber window_step",
}

ENGINE_FLAGS = (
    "--model m --device cpu --dtype float32 --mega-step-size 4 --block-size 8 --num-blocks 9 "
    "--max-num-seqs 2 --max-num-batched-tokens 7 --max-model-len 50 --enable-prefix-caching "
    "--no-enable-prefix-caching --attention-backend torch --graph-mode replay "
    "--num-speculative-tokens 2 --pipeline-parallel-size 2"
)
GREEDY_FLAGS = (
    "--max-tokens 3 --repetition-penalty 1.1 --stop-token-ids 1 2 --ignore-eos --no-ignore-eos"
)
COMMANDS = [
    f"generate one two --chat --json {GREEDY_FLAGS} --temperature 1 --top-k 2 --top-p 0.5 "
    "--seed 1 --stop a --stop b --logprobs 1",
    "generate --prompts-file - --encoding latin-1",
    f"verify one --chat {GREEDY_FLAGS}",
    "bench --batch-size 1 8 --repeats 2 --peers transformers ctranslate2 --json --plot a.png",
    "bench --random-weights smollm2-135m qwen3-0.6b llama-3.1-8b --peers",
    *(f"bench --workload {w}" for w in ("latency", "chat", "drafts", "pipeline")),
    *(f"bench --workload {w}" for w in ("lengths", "growth")),
]


@pytest.mark.parametrize("module", NAMES)
def test_each_name_is_at_its_path(module):
    if module.startswith(".viz"):
        pytest.importorskip("matplotlib")
    found = importlib.import_module("tinyengine" + module)
    assert [name for name in NAMES[module].split() if not hasattr(found, name)] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_each_flag_is_accepted(command):
    args = parse(f"{command} {ENGINE_FLAGS}".split())
    assert (args.command, args.block_size) == (command.split()[0], 8)
