"""A stage's process: read a job from stdin, load, agree with the other stages, and serve."""

import os
import shutil
import sys
import threading
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

import torch
from msgspec import msgpack

from tinyengine.pipeline.messages import Failure, Job
from tinyengine.pipeline.rendezvous import Rendezvous, Report
from tinyengine.pipeline.ring import Ring
from tinyengine.pipeline.stage import serve, split_layers
from tinyengine.pipeline.stage_runner import StageRunner
from tinyengine.startup.builder import load_runner
from tinyengine.startup.choices import choose_device, choose_dtype


def main() -> None:
    job = msgpack.decode(sys.stdin.buffer.read(), type=Job)
    threading.Thread(target=exit_with_parent, args=(job,), daemon=True).start()
    torch.set_num_threads(job.num_threads)
    rendezvous = Rendezvous(job.store_file, job.config.pipeline_parallel_size)
    try:
        runner, ring = start(job, rendezvous)
    except Exception as error:
        rendezvous.fail(Failure.of(error, job.stage))
        if job.store_file is None:
            raise  # on its own machine's terminal too
        sys.exit(1)
    serve(job.stage, runner, ring)
    leave(job)


def start(job: Job, rendezvous: Rendezvous) -> tuple[StageRunner, Ring]:
    device, gpu = choose_stage_device(job)
    config, model = replace(job.config, device=str(device)), job.model_config
    num_stages = config.pipeline_parallel_size
    checkpoint = job.checkpoint()
    dtype = choose_dtype(config.dtype, device, checkpoint)
    settings = asdict(config) | {"dtype": str(dtype), "device": None}
    settings["the model's shape"] = f"{model.num_hidden_layers} layers of width {model.hidden_size}"

    def ask_all(phase: str, num_blocks: int = 0) -> list[Report]:
        rendezvous.report(phase, job.stage, Report(num_blocks, gpu, settings))
        return rendezvous.roll_call(phase)

    def agree_on_blocks(room: int) -> int:
        """One block id names a block on every stage, so the one with least room decides."""
        return min(report.num_blocks for report in ask_all("loaded", room))

    reports = ask_all("placed")
    for name, value in reports[0].settings.items():
        if settings.get(name) != value:
            raise ValueError(f"{name} is {settings.get(name)} here, but {value} on stage 0")
    gpus = [report.gpu for report in reports]
    num_sharing = gpus.count(gpu) if gpu else job.num_local_stages
    layer_ids = split_layers(model.num_hidden_layers, num_stages)[job.stage]
    runner = load_runner(checkpoint, config, StageRunner, layer_ids, num_sharing, agree_on_blocks)
    ask_all("ready", runner.num_blocks)
    use_nccl = all(gpus) and len(set(gpus)) == num_stages  # it refuses two ranks on one card
    ring = Ring(rendezvous.store, job.stage, num_stages, rendezvous.host, use_nccl)
    return cast(StageRunner, runner), ring


def choose_stage_device(job: Job) -> tuple[torch.device, str | None]:
    """The device, and its UUID if it is a GPU."""
    device = choose_device(job.config.device)
    if device.type != "cuda":
        return device, None
    if ":" not in job.config.device:  # or the caller named one, as in cuda:1
        device = torch.device("cuda", job.local_stage % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device, str(torch.cuda.get_device_properties(device).uuid)


def exit_with_parent(job: Job) -> None:
    """A parent that is killed says nothing, but its orphans get a new parent."""
    while os.getppid() == job.parent_pid:
        time.sleep(0.2)
    leave(job)


def leave(job: Job) -> None:
    """Clean up for a parent that may be dead, and exit with no teardown that could wait on it."""
    if job.store_file:
        shutil.rmtree(Path(job.store_file).parent, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
