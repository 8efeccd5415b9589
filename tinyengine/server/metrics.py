"""The engine's counts and the server's own, for Prometheus."""

from collections.abc import Iterator
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tinyengine.llm import LLM

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self, llm: LLM) -> None:
        self.llm, self.registry = llm, CollectorRegistry()
        self.registry.register(self)
        self.first_token = self._histogram("first_token", "Until a stream's first token")
        self.request = self._histogram("request", "Until a request was answered in full")

    def collect(self) -> Iterator[Metric]:
        counts, scheduler = asdict(self.llm.stats), self.llm.engine.scheduler
        levels = {
            "used_blocks": counts.pop("used_blocks"),
            "blocks": scheduler.num_blocks,
            "running_requests": len(scheduler.running),
            "waiting_requests": len(scheduler.waiting),
        }
        for family, values in ((GaugeMetricFamily, levels), (CounterMetricFamily, counts)):
            for name, value in values.items():
                yield family(f"tinyengine_{name}", name.replace("_", " ").capitalize(), value)

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(
            f"tinyengine_{name}_seconds", text, buckets=SECONDS, registry=self.registry
        )
