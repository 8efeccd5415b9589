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

from tinyengine.pipeline.job import Job
from tinyengine.pipeline.messages import Failure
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
    device, has_own_gpu = choose_stage_device(job)
    config, model = replace(job.config, device=str(device)), job.model_config
    num_stages = config.pipeline_parallel_size
    settings = asdict(config) | {"dtype": str(choose_dtype(config.dtype, device)), "device": None}
    settings["the model's shape"] = f"{model.num_hidden_layers} layers of width {model.hidden_size}"

    def agree_on_blocks(room: int) -> int:
        rendezvous.report("loaded", job.stage, Report(room, has_own_gpu, settings))
        reports = rendezvous.roll_call("loaded")
        for name, value in reports[0].settings.items():
            if settings.get(name) != value:
                raise ValueError(f"{name} is {settings.get(name)} here, but {value} on stage 0")
        # One block id names a block on every stage, so the stage with least room decides for all.
        return min(report.num_blocks for report in reports)

    layer_ids = split_layers(model.num_hidden_layers, num_stages)[job.stage]
    num_sharing = 1 if has_own_gpu else job.num_local_stages
    checkpoint = job.checkpoint()
    runner = load_runner(checkpoint, config, StageRunner, layer_ids, num_sharing, agree_on_blocks)
    rendezvous.report("ready", job.stage, Report(runner.num_blocks, has_own_gpu, settings))
    use_nccl = all(other.has_own_gpu for other in rendezvous.roll_call("ready"))
    ring = Ring(rendezvous.store, job.stage, num_stages, rendezvous.host, use_nccl)
    return cast(StageRunner, runner), ring


def choose_stage_device(job: Job) -> tuple[torch.device, bool]:
    """The device, and whether it is a GPU that no other stage uses."""
    device = choose_device(job.config.device)
    if device.type != "cuda":
        return device, False
    num_gpus = 1  # if the caller named one, as in cuda:1
    if ":" not in job.config.device:
        num_gpus = torch.cuda.device_count()
        device = torch.device("cuda", job.local_stage % num_gpus)
    torch.cuda.set_device(device)
    return device, job.num_local_stages <= num_gpus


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
