"""Other engines, behind the same call as `TinyEngine`: run a workload, and note what happened."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from tinyengine.bench.engines import Attempt
from tinyengine.bench.workloads import Workload
from tinyengine.verification.reference import Reference


class Transformers:
    """`generate` on left-padded batches. Each batch runs until its last request has ended."""

    def __init__(self, model: Path, dtype: str, device: str) -> None:
        self.reference = Reference(model, dtype, device)

    def __call__(self, workload: Workload, run: Attempt) -> None:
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
        self, prompts: list[list[int]], max_tokens: int, eos: tuple[int, ...], run: Attempt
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

    def __call__(self, workload: Workload, run: Attempt) -> None:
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


class OpenVINO:
    """OpenVINO GenAI's continuous batching, in float32, on a folder that its exporter wrote."""

    def __init__(self, model: Path, eos_token_ids: tuple[int, ...], token_budget: int) -> None:
        import openvino_genai

        scheduler = openvino_genai.SchedulerConfig()
        scheduler.max_num_batched_tokens, scheduler.cache_size = token_budget, 1  # GB
        properties = {
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "INFERENCE_PRECISION_HINT": "f32",
            "KV_CACHE_PRECISION": "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
        self.pipe = openvino_genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)
        self.eos_token_ids = eos_token_ids

    def __call__(self, workload: Workload, run: Attempt) -> None:
        from openvino import Tensor
        from openvino_genai import GenerationConfig, GenerationStatus

        config = GenerationConfig(
            max_new_tokens=workload.max_tokens,
            ignore_eos=workload.ignore_eos,
            stop_token_ids=set() if workload.ignore_eos else set(self.eos_token_ids),
        )
        run.tokens, run.forward_passes = [[] for _ in workload.prompts], 0
        waiting = list(enumerate(workload.prompts))
        running: dict[int, Any] = {}
        # Its own `generate` would start every request at once, and tell no token's time.
        while waiting or running:
            while waiting and len(running) < workload.at_a_time:
                index, prompt = waiting.pop(0)
                ids = Tensor(np.array([prompt], np.int64))
                running[index] = self.pipe.add_request(index, ids, config)
            self.pipe.step()
            run.forward_passes += 1
            for index, handle in list(running.items()):
                while handle.can_read():
                    for output in handle.read().values():
                        run.tokens[index] += output.generated_ids
                        run.deliveries[index].append(run.elapsed())
                if handle.get_status() != GenerationStatus.RUNNING:
                    del running[index]
