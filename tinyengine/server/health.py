"""Whether the engine can still answer, so that a supervisor knows when to restart the server."""

import asyncio
import time
from contextlib import suppress

from tinyengine.config import SamplingParams
from tinyengine.llm import LLM

HUNG_SECONDS = 300  # for one plan
PROBE_SECONDS = 1  # how long a health check waits for the probe


class Health:
    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self._probe: asyncio.Task[None] | None = None

    async def problem(self) -> str | None:
        status = self.llm.frontend.status
        # Most failures pass, but after a fatal CUDA error every step fails. A tiny request tells
        # which this one was. We cannot wait for a client's: load balancers send none after a 503.
        if status.last_step_failed:
            if self._probe is None or self._probe.done():
                self._probe = asyncio.create_task(self._run_probe())
            await asyncio.wait([self._probe], timeout=PROBE_SECONDS)
        if status.closed:
            return "the server is shutting down"
        if status.last_step_failed:
            return "the engine has failed, and has not recovered; see the server's log"
        started = status.step_started
        if started is not None and time.monotonic() - started > HUNG_SECONDS:
            return f"the engine has been in one step for over {HUNG_SECONDS} seconds"
        return None

    async def _run_probe(self) -> None:
        params = SamplingParams(max_tokens=2, ignore_eos=True)  # a prefill and a decode step
        with suppress(Exception):  # the front end notes a step that fails
            await self.llm.agenerate([0], params)
