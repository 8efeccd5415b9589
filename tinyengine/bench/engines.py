"""tinyengine and its peers, each behind the same call: run a workload, and note what happened."""

import json
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from tinyengine.bench.workloads import Workload
from tinyengine.llm import LLM
from tinyengine.reference import Reference


@dataclass
class Run:
    tokens: list[list[int]] = field(default_factory=list)  # each request's output
    # request -> the times, in seconds from the start, at which its caller got new tokens
    deliveries: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    forward_passes: int | None = None
    wasted_rows: int = 0  # rows that ran after their request had ended
    seconds: float = 0.0
    started: float = field(default_factory=time.perf_counter)

    def elapsed(self) -> float:
        return time.perf_counter() - self.started


class TinyEngine:
    def __init__(self, model: Path, **options: Any) -> None:
        self.llm = LLM(model, **options)

    def __call__(self, workload: Workload, run: Run) -> None:
        step, before = self.llm.engine.step, self.llm.stats

        def timed_step() -> Any:
            updates = step()
            for update in updates:
                run.deliveries[update.request_id].append(run.elapsed())
            return updates

        options = {"max_tokens": workload.max_tokens, "ignore_eos": workload.ignore_eos}
        with patch.object(self.llm.engine, "step", timed_step):
            completions = self.llm.generate(workload.prompts, None, use_tqdm=False, **options)
        run.tokens = [completion.token_ids for completion in completions]
        run.forward_passes = self.llm.stats.forward_passes - before.forward_passes
        run.wasted_rows = self.llm.stats.wasted_tokens - before.wasted_tokens


class Transformers:
    """`generate` on left-padded batches. Each batch runs until its last request has ended."""

    def __init__(self, model: Path, dtype: str, device: str) -> None:
        self.reference = Reference(model, dtype, device)

    def __call__(self, workload: Workload, run: Run) -> None:
        run.forward_passes = 0
        eos = () if workload.ignore_eos else self.reference.checkpoint.eos_token_ids
        for start in range(0, len(workload.prompts), workload.at_a_time):
            prompts = workload.prompts[start : start + workload.at_a_time]
            rows, times = self._generate(prompts, workload.max_tokens, eos, run)
            run.forward_passes += len(times)
            for index, row in enumerate(rows, start):
                length = next((n for n, token in enumerate(row, 1) if token in eos), len(row))
                run.tokens.append(row[:length])
                run.deliveries[index] = times[:length]
                run.wasted_rows += len(row) - length

    def _generate(
        self, prompts: list[list[int]], max_tokens: int, eos: tuple[int, ...], run: Run
    ) -> tuple[list[list[int]], list[float]]:
        width = max(map(len, prompts))
        padded = [[-1] * (width - len(prompt)) + prompt for prompt in prompts]
        input_ids = torch.tensor(padded, device=self.reference.device)
        times: list[float] = []
        output = self.reference.model.generate(
            input_ids.clamp(min=0),
            attention_mask=(input_ids >= 0).long(),
            do_sample=False,
            max_new_tokens=max_tokens,
            eos_token_id=list(eos) or None,
            pad_token_id=0,
            streamer=SimpleNamespace(put=lambda _: times.append(run.elapsed()), end=lambda: None),
        )
        return output[:, width:].tolist(), times[1:]  # a streamer is sent the prompt first


class CTranslate2:
    """It batches prompts of similar length, and drops a row from its batch when it ends."""

    def __init__(self, model: Path, eos_token_ids: tuple[int, ...]) -> None:
        import ctranslate2

        self.generator = ctranslate2.Generator(
            str(model), compute_type="float32", intra_threads=torch.get_num_threads()
        )
        self.vocabulary = json.loads((model / "vocabulary.json").read_bytes())
        self.eos_token_ids = eos_token_ids

    def __call__(self, workload: Workload, run: Run) -> None:
        results = self.generator.generate_batch(
            [[self.vocabulary[token] for token in prompt] for prompt in workload.prompts],
            max_batch_size=workload.at_a_time,
            max_length=workload.max_tokens,
            end_token=[] if workload.ignore_eos else list(self.eos_token_ids),
            return_end_token=True,
            include_prompt_in_result=False,
            callback=lambda step: run.deliveries[step.batch_id].append(run.elapsed()),
        )
        run.tokens = [result.sequences_ids[0] for result in results]

    @staticmethod
    def convert(model: Path, folder: Path) -> Path:
        """Write the same weights, as float32, in CTranslate2's own format."""
        from ctranslate2.converters import TransformersConverter
        from transformers.utils import logging

        logging.disable_progress_bar()
        return Path(TransformersConverter(str(model)).convert(str(folder), quantization="float32"))
