"""How the processes find each other before there is a ring: through a key-value store."""

import os
import socket
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from msgspec import Struct, msgpack

from tinyengine.pipeline.messages import Failure

POLL_SECONDS = 0.05


class Report(Struct):
    """What a stage says about itself while it starts."""

    num_blocks: int  # that it has room for
    gpu: str | None  # its card's UUID: the same index is another card on another machine
    settings: dict[str, Any]  # these must be the same on every stage


class Rendezvous:
    """On one machine the store is a private `file`. With None, it is the one that torchrun has."""

    def __init__(self, file: str | None, num_stages: int, may_host: bool = False) -> None:
        self.num_stages = num_stages
        self.store: dist.Store
        if file:
            self.store, self.host = dist.FileStore(file, -1), "127.0.0.1"
            return
        master, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        hosts = may_host and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        store = dist.TCPStore(master, port, is_master=hosts, multi_tenant=True)
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"tinyengine/{attempt}", store)
        with socket.create_connection((master, port)) as probe:
            self.host = probe.getsockname()[0]  # our address on the network that leads there

    def report(self, phase: str, stage: int, report: Report) -> None:
        self._put(f"{phase}/{stage}", report)

    def fail(self, failure: Failure) -> None:
        """Call the start off for everyone. Later failures only follow from the first."""
        if self.store.add("failures", 1) == 1:
            self._put("failure", failure)

    def roll_call(self, phase: str, watch: Callable[[], None] = lambda: None) -> list[Report]:
        """Wait for every stage's report. It polls, so that a failure or Ctrl-C ends the wait."""
        keys = [f"{phase}/{stage}" for stage in range(self.num_stages)]
        while not self.store.check(keys):
            watch()
            if self.store.check(["failure"]):
                raise msgpack.decode(self.store.get("failure"), type=Failure).exception()
            time.sleep(POLL_SECONDS)
        return [msgpack.decode(self.store.get(key), type=Report) for key in keys]

    def _put(self, key: str, value: Struct) -> None:
        data: Any = msgpack.encode(value)  # the store takes bytes, whatever its annotation says
        self.store.set(key, data)
