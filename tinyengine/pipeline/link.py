"""The driver's place in the ring.

Ctrl-C cannot interrupt a wait in gloo, and must never split a message. So two threads do the
sending and receiving, and the caller's thread touches only their queues.
"""

import math
import os
import threading
import time
import weakref
from contextlib import suppress
from queue import Empty, SimpleQueue

from tinyengine.config import EngineConfig
from tinyengine.loading.checkpoint import Checkpoint
from tinyengine.pipeline.messages import Failure, Lost, Message, Result, Work, decode, encode
from tinyengine.pipeline.processes import Workers
from tinyengine.pipeline.ring import Ring


class Link:
    def __init__(
        self, checkpoint: Checkpoint, config: EngineConfig, closing: threading.Event
    ) -> None:
        self.closing = closing  # another thread sets it, to end any wait
        num_stages = config.pipeline_parallel_size
        self.workers = workers = Workers(num_stages)
        self.outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self.inbox: SimpleQueue[Message] = SimpleQueue()
        self.threads: list[threading.Thread] = []
        self.closed = False
        # It also runs if the engine is dropped unclosed, and when the interpreter exits.
        self._finalizer = weakref.finalize(self, _shut_down, workers, self.outbox, self.threads)
        try:
            workers.start(checkpoint, config)
            if workers.rank:  # under torchrun, only rank 0 goes on with the caller's script
                workers.wait()
                raise SystemExit(0)
            rendezvous = workers.rendezvous
            self.num_blocks = rendezvous.roll_call("ready", self._watch_start)[0].num_blocks
            ring = Ring(rendezvous.store, num_stages, num_stages, rendezvous.host)
            for job, box in ((_send_all, self.outbox), (_receive_all, self.inbox)):
                thread = threading.Thread(target=job, args=(ring, box), daemon=True)
                thread.start()
                self.threads.append(thread)
        except BaseException:
            self.close()
            raise

    @property
    def can_restart(self) -> bool:
        return not self.closed and self.workers.rank is None

    def send(self, message: Work | Result) -> None:
        self._check_usable()
        self.outbox.put(encode(message))

    def receive(self, epoch: int, seconds: float = math.inf) -> Result | Failure:
        """That epoch's next message. If a worker has died, it ends the others and raises why."""
        deadline = time.monotonic() + seconds
        while True:
            self._check_usable()
            try:
                message = self.inbox.get(timeout=0.5)
            except Empty:
                if death := self.workers.find_death():
                    break
                if time.monotonic() > deadline:
                    raise TimeoutError from None
                continue
            if isinstance(message, Result | Failure):
                if message.epoch == epoch:
                    return message
                continue
            assert isinstance(message, Lost)
            remote = Failure.death(message.stage, "its connection closed; its launcher says why")
            death = self.workers.find_death(wait_for=message.stage) or remote
            break
        self.close()
        raise death.exception()

    def close(self) -> None:
        self.closed = True
        _shut_down(self.workers, self.outbox, self.threads)
        self._finalizer.detach()  # only now, in case Ctrl-C cuts the line above short

    def _watch_start(self) -> None:
        self._check_usable()
        self.workers.report_death()

    def _check_usable(self) -> None:
        if os.getpid() != self.workers.parent_pid:
            raise RuntimeError(
                "a forked child cannot use its parent's pipeline; make a new LLM here"
            )
        if self.closing.is_set():
            raise RuntimeError("this LLM has been closed; make a new one")


def _send_all(ring: Ring, outbox: SimpleQueue[bytes | None]) -> None:
    with suppress(ConnectionError):  # the news comes round the ring
        while message := outbox.get():
            ring.send(message)


def _receive_all(ring: Ring, inbox: SimpleQueue[Message]) -> None:
    message = None
    while not isinstance(message, Lost):
        try:
            message = decode(ring.receive())
        except ConnectionError:
            message = Lost(ring.previous)
        inbox.put(message)


def _shut_down(
    workers: Workers, outbox: SimpleQueue[bytes | None], threads: list[threading.Thread]
) -> None:
    if os.getpid() != workers.parent_pid:  # a forked child, which must leave the workers alone
        return
    workers.stop()
    outbox.put(None)
    for thread in threads:
        if thread is not threading.current_thread():  # the garbage collector runs on any thread
            thread.join(timeout=10)
