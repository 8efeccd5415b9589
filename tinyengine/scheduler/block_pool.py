"""The blocks of the paged KV cache, and the prefix cache, which finds a block by its tokens."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable

from tinyengine.protocol import SCRATCH_BLOCK
from tinyengine.scheduler.request import Request


class BlockPool:
    """Each block has a reference count. At zero it is free, but stays cached until it is reused."""

    def __init__(self, num_blocks: int, block_size: int, enable_prefix_caching: bool) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.enable_prefix_caching = enable_prefix_caching
        # An ordered set. Blocks are taken from the front, so cached ones wait at the back.
        self.free = OrderedDict.fromkeys(range(SCRATCH_BLOCK + 1, SCRATCH_BLOCK + 1 + num_blocks))
        self.ref_counts: Counter[int] = Counter()
        self.block_by_hash: dict[bytes, int] = {}
        self.hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self.free)

    def num_missing(self, request: Request, num_tokens: int) -> int:
        """How many more blocks the request needs to hold `num_tokens` tokens."""
        return max(0, -(-num_tokens // self.block_size) - len(request.block_ids))

    def grow(self, request: Request, num_tokens: int) -> bool:
        """Give the request room for `num_tokens` tokens, or do nothing and return False."""
        missing = self.num_missing(request, num_tokens)
        if missing > self.num_free:
            return False
        for _ in range(missing):
            block = next(iter(self.free))
            self.uncache([block])  # it is about to be overwritten
            self._hold(request, block)
        return True

    def cost(self, request: Request) -> int:
        """How many free blocks it would take to admit the request."""
        num_shared = sum(block not in self.free for block in self._find_cached_prefix(request))
        return self.num_missing(request, request.num_tokens) - num_shared

    def admit(self, request: Request) -> bool:
        """Give a new request room for all its tokens, starting with cached blocks. All or none.

        Admitting it with room for only its first chunk would have it preempted halfway through.
        """
        if self.cost(request) > self.num_free:
            return False
        hits = self._find_cached_prefix(request)
        for block in hits:
            self._hold(request, block)
        request.num_cached_blocks = request.num_hit_blocks = len(hits)
        return self.grow(request, request.num_tokens)

    def release(self, request: Request) -> None:
        """Give up the request's blocks. The last is useless without the rest, so it goes first."""
        for block in reversed(request.block_ids):
            self.ref_counts[block] -= 1
            if self.ref_counts[block] == 0:
                self.free[block] = None
                self.free.move_to_end(block, last=block in self.hash_by_block)
        request.block_ids = []

    def cache_full_blocks(self, request: Request, num_written: int) -> None:
        """Add the blocks that the first `num_written` tokens fill to the prefix cache."""
        if not self.enable_prefix_caching:
            return
        while request.num_cached_blocks < num_written // self.block_size:
            block = request.block_ids[request.num_cached_blocks]
            block_hash = self._block_hash(request, request.num_cached_blocks)
            if block_hash not in self.block_by_hash:  # else another request came first
                self.block_by_hash[block_hash] = block
                self.hash_by_block[block] = block_hash
            request.num_cached_blocks += 1

    def uncache(self, blocks: Iterable[int]) -> None:
        """Take these blocks out of the prefix cache."""
        for block in blocks:
            if block in self.hash_by_block:
                del self.block_by_hash[self.hash_by_block.pop(block)]

    def cached_blocks(self) -> dict[int, bytes]:
        """Each cached block's hash, in order of eviction. It is right even after Ctrl-C."""
        hashes = {b: self.hash_by_block.get(b) for b in [*self.free, *self.hash_by_block]}
        return {block: h for block, h in hashes.items() if h and self.block_by_hash.get(h) == block}

    def restore_cache(self, cached: dict[int, bytes]) -> None:
        """Give a new pool the `cached_blocks` of an old one."""
        for block, block_hash in cached.items():
            self.block_by_hash[block_hash], self.hash_by_block[block] = block, block_hash
            self.free.move_to_end(block)

    def _hold(self, request: Request, block: int) -> None:
        self.free.pop(block, None)
        self.ref_counts[block] += 1
        request.block_ids.append(block)

    def _find_cached_prefix(self, request: Request) -> list[int]:
        hits: list[int] = []
        # A cache hit gives no logits. We need the last token's, and for `prompt_logprobs` all.
        most = 0 if request.is_being_scored else (request.num_tokens - 1) // self.block_size
        while self.block_by_hash and len(hits) < most:
            block = self.block_by_hash.get(self._block_hash(request, len(hits)))
            if block is None:
                break
            hits.append(block)
        return hits

    def _block_hash(self, request: Request, index: int) -> bytes:
        """A block's KV depends on all earlier tokens, so each hash includes the one before."""
        hashes = request.block_hashes
        while len(hashes) <= index:
            start = len(hashes) * self.block_size
            tokens = array("q", request.token_ids[start : start + self.block_size])
            parent = hashes[-1] if hashes else b""
            hashes.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return hashes[index]
