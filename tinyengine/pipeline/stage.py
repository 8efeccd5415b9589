"""One stage: take a plan and hidden states from the ring, run some layers, pass both on."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from tinyengine.pipeline.messages import Failure, Lost, Message, Result, Work, decode, encode
from tinyengine.pipeline.ring import Ring
from tinyengine.protocol import Stats
from tinyengine.runner.device import upload
from tinyengine.runner.model_runner import ModelRunner


def split_layers(num_layers: int, num_stages: int) -> list[range]:
    """Spare layers go to the early stages, since the last one also has the head and the sampler.

    >>> split_layers(8, 3)
    [range(0, 3), range(3, 6), range(6, 8)]
    """
    each, spare = divmod(num_layers, num_stages)
    ends = accumulate(each + (stage < spare) for stage in range(num_stages))
    return [range(start, end) for start, end in pairwise([0, *ends])]


class StageRunner(ModelRunner):
    """Every stage sees every plan, so each keeps the same batch and builds the same metadata."""

    epoch = 0

    @torch.inference_mode()
    def run(self, work: Work, hidden: Tensor | None) -> tuple[Message, Tensor | None]:
        """What to pass on: the plan and hidden states [T, hidden], or at the end the result."""
        if work.epoch != self.epoch:
            self.epoch = work.epoch
            self.reset()
        requests = self.batch.update(work.plan)
        metadata = self.batch.metadata(requests, [request.seq_len for request in requests])
        metadata = upload(metadata, self.device)
        if hidden is None:
            # The first stage never sees the sampler. It knows the newest token from the plan.
            input_ids = torch.tensor([token for request in requests for token in request.input_ids])
            hidden = self.forward(upload(input_ids, self.device), metadata)
        else:
            attend = self.backend.prepare(metadata, self.kv_cache)
            hidden = self.model.run_layers(hidden.to(self.device), metadata.positions, attend)
        if not self.model.is_last:
            return work, hidden
        self.stats = Stats(forward_passes=1)
        output = self.sample_step(requests, hidden)
        return Result(work.epoch, output, self.stats), None


def serve(stage: int, runner: StageRunner, ring: Ring) -> None:
    """Work until a neighbour goes. That is also how the driver says that it is done."""
    message: Message | None = None
    while not isinstance(message, Lost):
        message, hidden = _receive(runner, ring)
        if isinstance(message, Work):
            epoch = message.epoch
            try:
                message, hidden = runner.run(message, hidden)
            except Exception as error:
                message, hidden = Failure.of(error, stage, epoch), None
        try:
            ring.send(encode(message))
            if hidden is not None:
                ring.send_hidden(hidden)
        except ConnectionError:
            return


def _receive(runner: StageRunner, ring: Ring) -> tuple[Message, Tensor | None]:
    try:
        message = decode(ring.receive())
        if runner.model.is_first or not isinstance(message, Work):
            return message, None
        num_tokens = sum(entry.num_scheduled_tokens for entry in message.plan.scheduled)
        shape = (num_tokens, runner.model.hidden_size)
        return message, ring.receive_hidden(shape, runner.model.dtype)
    except ConnectionError:
        return Lost(ring.previous), None
