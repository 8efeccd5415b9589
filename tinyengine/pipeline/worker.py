"""A stage's process: read a job from stdin, load, agree with the other stages, and serve."""

import os
import shutil
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path

import torch
from msgspec import msgpack

from tinyengine.loading.loader import load_model
from tinyengine.pipeline.job import Job
from tinyengine.pipeline.messages import Failure
from tinyengine.pipeline.rendezvous import Rendezvous, Report
from tinyengine.pipeline.ring import Ring
from tinyengine.pipeline.stage import StageRunner, serve, split_layers
from tinyengine.startup.choices import attention_spec, choose_backend, choose_device, choose_kernels
from tinyengine.startup.memory import check_pool_fits, choose_num_blocks, working_memory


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
    config, checkpoint = job.config, job.checkpoint()
    num_stages, num_layers = config.pipeline_parallel_size, checkpoint.config.num_hidden_layers
    max_model_len = checkpoint.max_model_len(config.max_model_len)
    layer_ids = split_layers(num_layers, num_stages)[job.stage]
    device, has_own_gpu = choose_stage_device(job)
    spec = attention_spec(checkpoint, config, device)
    if config.num_blocks:
        check_pool_fits(config.num_blocks, spec, len(layer_ids))
    kernels = choose_kernels(config.kernels, spec.dtype, device)
    model = load_model(checkpoint, spec.dtype, device, layer_ids, kernels)
    backend = choose_backend(config.attention_backend, spec)

    # Stages that share a device must leave room for each other's part of the cache.
    num_sharing = 1 if has_own_gpu else job.num_local_stages
    cached_layers = min(num_layers, num_sharing * len(layer_ids))
    reserve = num_sharing * working_memory(config, model)
    room = choose_num_blocks(config, spec, cached_layers, max_model_len, reserve)
    settings = asdict(config) | {"dtype": str(model.dtype), "device": None}
    settings["the model's shape"] = f"{num_layers} layers of width {model.hidden_size}"
    report = Report(room, has_own_gpu, settings)
    rendezvous.report("loaded", job.stage, report)
    reports = rendezvous.roll_call("loaded")
    for name, value in reports[0].settings.items():
        if settings.get(name) != value:
            raise ValueError(f"{name} is {settings.get(name)} here, but {value} on stage 0")

    # One block id names a block on every stage, so the stage with least room decides for all.
    report.num_blocks = min(other.num_blocks for other in reports)
    runner = StageRunner(model, config, max_model_len, report.num_blocks, backend)
    rendezvous.report("ready", job.stage, report)
    use_nccl = all(other.has_own_gpu for other in rendezvous.roll_call("ready"))
    return runner, Ring(rendezvous.store, job.stage, num_stages, rendezvous.host, use_nccl)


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
