"""The wire: driver -> stage 0 -> stage 1 -> ... -> driver, on torch.distributed.

Everything travels the same way round and in order, so a result needs no plan number, and a
failure needs no channel of its own.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

CONNECT_TIMEOUT = timedelta(seconds=30)
FOREVER = timedelta(days=3650)  # an engine may sit idle; a dead neighbour shows at once anyway


class Ring:
    """One member's two links. Stage k has rank k, and the driver comes after the last stage.

    The groups are built directly, so the default process group stays the caller's.
    """

    def __init__(
        self, store: dist.Store, rank: int, num_stages: int, host: str, use_nccl: bool = False
    ) -> None:
        self.next, self.previous = (rank + 1) % (num_stages + 1), (rank - 1) % (num_stages + 1)
        gloo: Any = dist.ProcessGroupGloo
        # Left to itself, gloo would listen on whatever address the machine's name resolves to.
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        options._timeout = CONNECT_TIMEOUT
        self.gloo = gloo(dist.PrefixStore("gloo", store), rank, num_stages + 1, options)
        self.nccl = None
        if use_nccl:
            nccl: Any = dist.ProcessGroupNCCL
            options = nccl.Options()
            options._timeout = FOREVER
            self.nccl = nccl(dist.PrefixStore("nccl", store), rank, num_stages, options)

    def send(self, message: bytes) -> None:
        data = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        _transfer(self.gloo.send, torch.tensor([len(data)]), self.next)
        _transfer(self.gloo.send, data, self.next)

    def receive(self) -> bytes:
        size = _transfer(self.gloo.recv, torch.empty(1, dtype=torch.int64), self.previous)
        data = torch.empty(int(size), dtype=torch.uint8)
        return _transfer(self.gloo.recv, data, self.previous).numpy().tobytes()

    def send_hidden(self, hidden: Tensor) -> None:
        if self.nccl:
            _transfer(self.nccl.send, hidden.contiguous(), self.next)
        else:
            _transfer(self.gloo.send, hidden.cpu().contiguous(), self.next)

    def receive_hidden(self, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        hidden = torch.empty(shape, dtype=dtype, device="cuda" if self.nccl else "cpu")
        return _transfer((self.nccl or self.gloo).recv, hidden, self.previous)


def _transfer(operation: Callable[..., Any], tensor: Tensor, peer: int) -> Tensor:
    """Always wait: until a send is done, it reads memory that the next step may reuse."""
    try:
        work = operation([tensor], peer, 0)
        # With no time limit, NCCL makes only the stream wait, and the host goes on.
        work.wait() if tensor.is_cuda else work.wait(FOREVER)
    except RuntimeError as error:  # gloo's, and NCCL's DistBackendError
        raise ConnectionError(str(error)) from error
    return tensor
