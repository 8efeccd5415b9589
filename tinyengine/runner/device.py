"""Getting tensors onto the device and back."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")
ReadBack = Callable[[], tuple[np.ndarray, np.ndarray]]


@contextmanager
def plain_torch() -> Iterator[None]:
    """Set aside the caller's autocast and default device. They would change our tensors too."""
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.empty(0).device.type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


def upload(value: T, device: torch.device) -> T:
    """A tensor, or a dataclass of them, on the device. The host does not wait for the copy."""
    if device.type == "cpu":
        return value
    item: Any = value
    if isinstance(item, Tensor):
        item = _pinned(item, device).to(device, non_blocking=True)
    elif dataclasses.is_dataclass(value):
        item = type(item)(**{name: upload(part, device) for name, part in vars(item).items()})
    return item


def upload_into(target: T, source: T) -> None:
    """Overwrite the tensors of `target`, on the device, with those of `source`, on the host."""
    for old, new in zip(leaves(target), leaves(source), strict=True):
        if type(new) is Tensor and new.numel():
            if old.numel() != new.numel():  # a block table with room to spare
                old = old[:, : new.shape[1]]
            old.copy_(_pinned(new, old.device) if old.is_cuda else new, non_blocking=True)


def start_read_back(tokens: Tensor, logprobs: Tensor) -> ReadBack:
    """Queue a copy of tokens [N] and logprobs [N, count, 2]. What it returns waits for that copy.

    Later work may then overwrite them. Both go in one copy: float64 holds any token id exactly.
    """
    flat = torch.cat([tokens, logprobs.flatten()]).to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def wait() -> tuple[np.ndarray, np.ndarray]:
        if copied:
            copied.synchronize()
        ids, values = flat.numpy()[: len(tokens)], flat.numpy()[len(tokens) :]
        return ids.astype(np.int64), values.reshape(logprobs.shape)

    return wait


def leaves(value: Any) -> list[Any]:
    """Every field of a dataclass, and of the dataclasses inside it."""
    found = []
    for part in vars(value).values():
        found += leaves(part) if hasattr(part, "__dataclass_fields__") else [part]
    return found


def _pinned(tensor: Tensor, device: torch.device) -> Tensor:
    # A copy that is still pending must not see its source change, so each gets a buffer of its
    # own. PyTorch caches them, and hands one out again only when the copy from it has finished.
    return tensor.pin_memory() if device.type == "cuda" else tensor
