"""The driver's view of the stages: plans go in, and results come out in the same order."""

from dataclasses import replace

from tinyengine.config import EngineConfig
from tinyengine.loading.checkpoint import Checkpoint
from tinyengine.pipeline.link import Link
from tinyengine.pipeline.messages import Failure, Work
from tinyengine.protocol import ModelRunnerOutput, SchedulerOutput, Stats


class PipelineRunner:
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig) -> None:
        _check_options(config, checkpoint.config.num_hidden_layers)
        self.link = Link(checkpoint, config)
        self.num_blocks = self.link.num_blocks
        self.checkpoint, self.config = checkpoint, replace(config, num_blocks=self.num_blocks)
        self.stats = Stats()
        self.epoch = 0

    def submit(self, plan: SchedulerOutput) -> None:
        if self.link.closed:  # a worker died, and the call that met it has had its error
            self.link = Link(self.checkpoint, self.config)
        self.link.send(Work(self.epoch, plan))

    def collect(self) -> ModelRunnerOutput:
        """Wait for the result of the oldest plan in flight."""
        while (message := self.link.receive()).epoch != self.epoch:
            pass
        if isinstance(message, Failure):
            raise message.exception()
        self.stats += message.stats
        return message.output

    def execute(self, plan: SchedulerOutput) -> ModelRunnerOutput:
        self.submit(plan)
        return self.collect()

    def reset(self) -> None:
        """Nothing is waited for. Each stage forgets its requests when it meets the new epoch."""
        self.epoch += 1

    def close(self) -> None:
        self.link.close()


def _check_options(config: EngineConfig, num_layers: int) -> None:
    num_stages = config.pipeline_parallel_size
    if num_stages > num_layers:
        raise ValueError(
            f"pipeline_parallel_size={num_stages}, but the model has only {num_layers} layers"
        )
    if config.graph_mode not in ("auto", "off"):
        raise ValueError(
            f"pipeline stages run eagerly: leave out graph_mode={config.graph_mode!r}, "
            "or set pipeline_parallel_size=1"
        )
