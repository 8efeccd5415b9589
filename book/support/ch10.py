"""Chapter 10's figures and checkers."""

from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Arc
from torch import Tensor

from support.example import real_folder, silence
from support.exercises import Mismatch, exercise, expect
from tinyengine.startup.builder import open_model
from tinyengine.viz.style import ALERT, COLOURS, GREY, INK, cell, picture, subplots


def _turn_neighbours(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x, y = heads[..., 0::2], heads[..., 1::2]
    return torch.stack([x * cos - y * sin, y * cos + x * sin], dim=-1).flatten(-2)


def _turn_halves(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x, y = heads.chunk(2, dim=-1)
    return torch.cat([x * cos - y * sin, y * cos + x * sin], dim=-1)


def model_from_the_paper() -> Any:
    """The package's SmolLM2, with a RoPE that pairs neighbouring channels."""

    def norm_rotate(query: Tensor, key: Tensor, rotation: Tensor, *_: Any) -> list[Tensor]:
        return [_turn_neighbours(heads, *rotation.chunk(2, dim=1)) for heads in (query, key)]

    with silence():
        model: Any = open_model(real_folder(), "cpu", "float32", "torch")
    for layer in model.layers:
        layer.kernels = replace(layer.kernels, norm_rotate=norm_rotate)
    return model


@picture
def pairings(head_dim: int, pair: int) -> tuple[Figure, str]:
    half = head_dim // 2
    layouts = {
        "Neighbours: the paper": [(2 * i, 2 * i + 1) for i in range(half)],
        "Halves: this checkpoint": [(i, i + half) for i in range(half)],
    }
    figure, axes = subplots(8.6, 3.5, 2, 1, height_ratios=[2.3, 3.6])
    for ax, (title, pairs), top in zip(axes, layouts.items(), (1.2, 2.5), strict=True):
        for index, (left, right) in enumerate(pairs):
            kind, ink = ("solid", COLOURS[0]) if index == pair else ("light", GREY)
            for channel in (left, right):
                cell(ax, channel, 0, channel, kind, ink)
                ax.text(channel, -0.8, index, ha="center", va="center", color=ink, size=8.5)
            centre, width = ((left + right) / 2, 0.42), 2.2 if index == pair else 0.7
            size = right - left, 2 * top - 1.1
            ax.add_artist(Arc(centre, *size, theta2=180, color=ink, linewidth=width))
        for y, label in ((0, "channel"), (-0.8, "pair")):
            ax.text(-0.7, y, label, ha="right", va="center", size=8.5)
        ax.set(xlim=(-2, head_dim - 0.4), ylim=(-1.1, top), title=title)
        ax.axis("off")
    paper, checkpoint = (pairs[pair] for pairs in layouts.values())
    return figure, (
        f"The {head_dim} channels of a head, joined in pairs in two ways. Pair {pair} is channels "
        f"{paper} in the paper, and channels {checkpoint} in this checkpoint."
    )


@picture
def attention_maps(
    traces: dict[str, list[tuple[Tensor, Tensor]]], words: Sequence[str], layer: int, head: int
) -> tuple[Figure, str]:
    """A trace has each layer's queries [T, heads, dim] and keys [T, kv_heads, dim]."""
    figure, axes = subplots(8.6, 4.4, 1, len(traces), sharey=True)
    ticks, labels = range(len(words)), [word.strip() for word in words]
    future = torch.ones(len(words), len(words), dtype=torch.bool).triu(1)
    remarks = []
    for ax, (name, trace), ink in zip(axes, traces.items(), (INK, ALERT), strict=True):
        query, key = trace[layer]
        kv_head = head // (query.shape[1] // key.shape[1])
        scores = query[:, head] @ key[:, kv_head].T / query.shape[2] ** 0.5
        weights = scores.masked_fill(future, -torch.inf).softmax(dim=-1)
        image = ax.imshow(weights, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        ax.set_xticks(ticks, labels, rotation=90, color=INK, size=8.5)
        ax.set_yticks(ticks, labels, color=INK, size=8.5)
        ax.set_xlabel("key")
        ax.set_title(name, color=ink)
        previous = round(float(weights.diagonal(-1)[1:].mean()), 1)
        remarks.append(f"{previous} ({name.lower()})")
    axes[0].set_ylabel("query")
    figure.colorbar(image, ax=axes, shrink=0.7, label="share of the query's attention")
    title = f"Layer {layer}: query head {head}, which reads KV head {kv_head}"
    figure.suptitle(title, x=0.01, ha="left", size=10.5)
    return figure, f"{title}. The previous token's mean share is {' and '.join(remarks)}."


def _expect_tensor(got: Any, shape: Sequence[int], what: str) -> None:
    if got is ...:
        raise NotImplementedError
    if not torch.is_tensor(got) or got.shape != tuple(shape):
        found = f"of shape {list(got.shape)}" if torch.is_tensor(got) else type(got).__name__
        raise Mismatch(f"{what} should be a tensor of shape {list(shape)}, not {found}")


@exercise("A head has 4096 / 32 channels. A token stores a key and a value in every layer.")
def check_by_hand(answer: Any) -> str:
    if not isinstance(answer, tuple | list) or len(answer) != 3:
        raise Mismatch("Give three things: ([rows, columns], KV head, bytes)")
    shape, kv_head, size = answer
    if shape is not ... and not (isinstance(shape, tuple | list) and len(shape) == 2):
        raise Mismatch("Give the shape as two numbers: [rows, columns]")
    head_dim = 4096 // 32
    expect(shape, [8 * head_dim, 4096], "The shape", reveal=False)
    expect(kv_head, 13 // (32 // 8), "The KV head", reveal=False)
    expect(size, 2 * 32 * 8 * head_dim * 2, "The number of bytes", reveal=False)
    return "So 8,192 tokens fill 1 GiB. With a KV head for each query head they would fill 4."


@exercise(
    "A row of the weight makes one channel. Within each head, new row 2i is old row i, and new "
    "row 2i + 1 is old row i + head_dim / 2."
)
def check_interleave(interleave: Any) -> str:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    for heads, dim in ((1, 4), (1, 16), (3, 8)):
        x, angles = draw(5, 12), draw(5, 1, dim // 2)
        old = [draw(heads * dim, 12) for _ in "qk"]
        new = [interleave(weight.clone(), dim) for weight in old]
        for weight in new:
            _expect_tensor(weight, old[0].shape, "The result")
        scores = []
        for turn, weights in ((_turn_halves, old), (_turn_neighbours, new)):
            projected = ((x @ weight.double().T).unflatten(1, (heads, dim)) for weight in weights)
            query, key = (turn(part, angles.cos(), angles.sin()) for part in projected)
            scores.append(torch.einsum("qhd,khd->hqk", query, key))
        if not torch.allclose(*scores, atol=1e-3):
            raise Mismatch(f"The attention scores change, with heads={heads} and head_dim={dim}")
    return "The two layouts give the same scores, so each is right for its own weights."


@exercise("bfloat16 has 8 bits of precision. What is torch.tensor(257).bfloat16()?")
def check_fast_rotation(fast_rotation: Any) -> str:
    config = SimpleNamespace(head_dim=64, rope_theta=100_000)
    positions = torch.tensor([0, 1, 257, 1001, 8191])
    speeds = config.rope_theta ** -(torch.arange(32, dtype=torch.float64) / 32)
    angles = positions[:, None, None] * speeds
    for dtype in (torch.float32, torch.bfloat16):
        result = fast_rotation(positions, config, dtype)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise Mismatch("Return two tensors: (cos, sin)")
        for name, got, wanted in zip(
            ("cos", "sin"), result, (angles.cos(), angles.sin()), strict=True
        ):
            _expect_tensor(got, wanted.shape, name)
            expect(got.dtype, dtype, f"The dtype of {name}")
            errors = (got - wanted).abs().amax(dim=(1, 2))
            for position, error in zip(positions.tolist(), errors.tolist(), strict=True):
                if not error < 0.01:
                    raise Mismatch(
                        f"In {dtype}, {name} at position {position} is off by {error:.2f}"
                    )
    return "A cosine survives rounding. An angle of thousands of radians does not."
