"""The tile sizes among which attention's kernels are tuned.

The first config of each list is the default. It fits the least shared memory that a supported GPU
has: 99 KiB on NVIDIA's, 64 KiB on AMD's. The others are for NVIDIA GPUs with more. Up to a head
size of 128 they were picked by timing on an H100, among those that also fit with float32 inputs.
"""

from amp_fx.triton_kernels.launching import Config

FORWARD, QUERIES, KEYS = "forward", "queries", "keys"
LARGE_SHARED_MEMORY = 160 << 10  # the shared memory that a GPU needs for the other configs

# (BLOCK_M, BLOCK_N, warps, stages), by the largest head size that they serve.
_TILES = {
    FORWARD: {
        64: [(128, 64, 8, 2), (64, 64, 4, 3), (128, 64, 8, 3)],
        128: [(128, 32, 8, 2), (128, 64, 8, 2)],
        256: [(64, 16, 4, 1), (128, 32, 8, 2)],
    },
    QUERIES: {
        64: [(128, 32, 8, 2), (64, 64, 4, 3), (64, 32, 4, 3)],
        128: [(128, 16, 8, 2), (128, 32, 8, 2), (64, 32, 4, 3)],
        256: [(32, 16, 4, 1), (64, 32, 4, 1)],
    },
    KEYS: {
        64: [(32, 64, 4, 2), (32, 64, 4, 3), (64, 64, 4, 3)],
        128: [(16, 64, 8, 2), (64, 64, 4, 2), (32, 64, 4, 3)],
        256: [(16, 32, 4, 1), (32, 64, 8, 1)],
    },
}


def configs(kernel: str, head_size: int, shared_memory: int) -> list[Config]:
    tiles = next(tiles for limit, tiles in _TILES[kernel].items() if head_size <= limit)
    return [
        Config(warps, stages, (("BLOCK_M", m), ("BLOCK_N", n)))
        for m, n, warps, stages in (tiles if shared_memory >= LARGE_SHARED_MEMORY else tiles[:1])
    ]
