"""Start the workers that belong on this machine, notice if they die, and end them."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from msgspec import msgpack

from tinyengine.config import EngineConfig
from tinyengine.loading.checkpoint import Checkpoint
from tinyengine.pipeline.messages import Failure, Job
from tinyengine.pipeline.rendezvous import Rendezvous


def torchrun_rank(num_stages: int) -> int | None:
    """This process's rank, if torchrun started it as one of several."""
    world_size = int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    if world_size not in (1, num_stages):
        raise ValueError(
            f"torchrun started {world_size} processes, but pipeline_parallel_size={num_stages}"
        )
    return int(os.environ["RANK"]) if world_size > 1 else None


class Workers:
    """One process for each stage. Under torchrun, each rank starts just its own."""

    def __init__(self, num_stages: int) -> None:
        self.rank = torchrun_rank(num_stages)
        self.processes: dict[int, subprocess.Popen[bytes]] = {}  # by stage
        self.parent_pid = os.getpid()
        # Not a TemporaryDirectory, which a forked child would delete as it exits.
        self.folder = tempfile.mkdtemp(prefix="tinyengine-")
        self.store_file = f"{self.folder}/store" if self.rank is None else None
        self.rendezvous = Rendezvous(self.store_file, num_stages, may_host=self.rank == 0)

    def start(self, checkpoint: Checkpoint, config: EngineConfig) -> None:
        # A fresh interpreter, unlike multiprocessing, never runs the caller's script again.
        command = [sys.executable, "-P", "-m", "tinyengine.pipeline.worker"]
        paths = [*map(str, sys.path), str(Path(__file__).parents[2])]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        num_threads = torch.get_num_threads()
        if self.rank is None:
            num_local = config.pipeline_parallel_size
            stages = {stage: stage for stage in range(num_local)}
            num_threads = max(1, num_threads // num_local)
            env["NCCL_SOCKET_IFNAME"] = "lo"
        else:
            if self.rendezvous.store.add(f"engines/{self.rank}", 1) > 1:
                raise RuntimeError("under torchrun, a job can start its pipeline only once")
            num_local = int(os.environ["LOCAL_WORLD_SIZE"])
            stages = {self.rank: int(os.environ["LOCAL_RANK"])}
        for stage, local_stage in stages.items():
            job = Job(
                stage=stage,
                local_stage=local_stage,
                num_local_stages=num_local,
                num_threads=num_threads,
                parent_pid=self.parent_pid,
                store_file=self.store_file,
                config=config,
                model_config=checkpoint.config,
                weight_files=[str(file) for file in checkpoint.weight_files],
            )
            with tempfile.TemporaryFile() as stdin:
                stdin.write(msgpack.encode(job))
                stdin.seek(0)
                # In a session of its own it misses Ctrl-C, which is for the caller to handle.
                self.processes[stage] = subprocess.Popen(
                    command, stdin=stdin, env=env, start_new_session=True
                )

    def find_death(self, wait_for: int | None = None) -> Failure | None:
        """A worker that leaves because its neighbour has gone exits with 0, and is not blamed."""
        if wait_for in self.processes:  # its sockets close a moment before it is seen to exit
            with suppress(subprocess.TimeoutExpired):
                self.processes[wait_for].wait(2)
        for stage, process in self.processes.items():
            if code := process.poll():
                if code < 0:
                    return Failure.death(stage, f"signal {-code} ({signal.strsignal(-code)})")
                return Failure.death(stage, f"exit code {code}; see its output on stderr")
        return None

    def report_death(self) -> None:
        """While the stages start, a dead one cannot tell the others itself."""
        if failure := self.find_death():
            self.rendezvous.fail(failure)

    def wait(self) -> None:
        """Under torchrun, this is all that the ranks after the first have to do."""
        for process in self.processes.values():
            process.wait()
        if failure := self.find_death():
            self.rendezvous.fail(failure)
            raise failure.exception()

    def stop(self) -> None:
        """They hold nothing worth saving, and a kill also ends one that is stuck."""
        for process in self.processes.values():
            process.kill()
        for process in self.processes.values():
            process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
