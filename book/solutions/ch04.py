"""Solutions for chapter 4. Each `_wrong` is a plausible mistake that its checker must catch."""

requests_that_fit = (
    131_072 // 4096,  # 16 GiB / 128 KiB is 131,072 slots
    8192 // 32,  # or 8,192 blocks, and 500 tokens take 32 of them
)

requests_that_fit_wrong = (32, 131_072 // 500)


def block_hashes(token_ids, block_size):
    from hashlib import sha256

    hashes, parent = [], b""
    for end in range(block_size, len(token_ids) + 1, block_size):
        parent = sha256(parent + repr(token_ids[end - block_size : end]).encode()).digest()
        hashes.append(parent)
    return hashes


def block_hashes_wrong(token_ids, block_size):
    """Forgets that a block's keys and values depend on the blocks before it."""
    ends = range(block_size, len(token_ids) + 1, block_size)
    return [hash(tuple(token_ids[end - block_size : end])) for end in ends]


def blocks_to_publish(request, block_size):
    # The newest token never went through the model, so its slot holds whatever was there before.
    return (request.num_tokens - 1) // block_size


def blocks_to_publish_wrong(request, block_size):
    """Safe, but three times in four it throws away a good block."""
    return request.num_tokens // block_size - 1
