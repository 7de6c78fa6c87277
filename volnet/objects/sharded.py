"""Neuroglancer's sharded format, which keeps the bytes of many ids in few files.

    shard:   where each minishard's index lies | the data of each id | each minishard's index

tensorstore reads it. It cannot write meshes, whose triangles lie before the bytes that the index names.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from volnet.volumes.formats.store import Store, tensorstore

FILES = r"[0-9a-f]+\.shard"


def _rotated(x: np.ndarray, bits: int) -> np.ndarray:
    return (x << bits) | (x >> (32 - bits))


def _mixed(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


def murmur(ids: np.ndarray) -> np.ndarray:
    """The low half of Appleby's MurmurHash3_x86_128 of each id's 8 bytes, with the seed 0."""
    low, high = ids.astype("<u8").view("<u4").reshape(-1, 2).T
    state = np.full((4, len(ids)), 8, np.uint32)
    state[0] ^= _rotated(low * 0x239B961B, 15) * 0xAB0E9789
    state[1] ^= _rotated(high * 0xAB0E9789, 16) * 0x38B34AE5
    for step in (np.asarray, _mixed):
        state = step(state)
        state[0] = state.sum(0, np.uint32)
        state[1:] += state[0]
    return state[0].astype(np.uint64) | (state[1].astype(np.uint64) << 32)


@dataclass(frozen=True)
class Sharding:
    """The hash spreads any ids evenly over `2 ** bits` files."""

    bits: int
    minishard_bits: int = 6

    @property
    def spec(self) -> dict[str, Any]:
        return {
            "@type": "neuroglancer_uint64_sharded_v1",
            "hash": "murmurhash3_x86_128",
            "preshift_bits": 0,
            "minishard_bits": self.minishard_bits,
            "shard_bits": self.bits,
        }

    def shards(self, ids: np.ndarray) -> np.ndarray:
        return (murmur(ids) >> self.minishard_bits).astype(np.int64) % (1 << self.bits)

    def name(self, shard: int) -> str:
        return f"{shard:0{-(-self.bits // 4)}x}.shard"

    def frame(self, ids: np.ndarray, sizes: Sequence[int], named: Sequence[int]) -> tuple[bytes, bytes]:
        """What stands before and after the data of a shard.

        The `ids` rise, and each has `sizes` bytes, of which the index names the last `named`.
        """
        count, ends, lengths = 1 << self.minishard_bits, np.cumsum(sizes, dtype="u8"), np.array(named, "u8")
        minishards, indices = murmur(ids) % count, []
        for own in (minishards == minishard for minishard in range(count)):
            steps = np.diff([ids[own].astype("u8"), ends[own]], prepend=np.uint64(0))
            indices.append(
                np.stack([steps[0], steps[1] - lengths[own], lengths[own]]).astype("<u8").tobytes()
            )
        bounds = np.cumsum([sum(sizes), *map(len, indices)])
        return np.column_stack([bounds[:-1], bounds[1:]]).astype("<u8").tobytes(), b"".join(indices)


def some_sizes(folder: Path, spec: dict[str, Any]) -> dict[int, int]:
    """The bytes of each id in the first shard, with those that lie before it."""
    sizes: dict[int, int] = {}
    for path in sorted(folder.glob("*.shard"))[:1] * (spec.get("minishard_index_encoding", "raw") == "raw"):
        start = 16 << spec["minishard_bits"]
        bounds = np.fromfile(path, "<u8", start // 8).reshape(-1, 2).tolist()
        indices = [np.fromfile(path, "<u8", (b - a) // 8, offset=start + a).reshape(3, -1) for a, b in bounds]
        ids = np.concatenate([index[0].cumsum() for index in indices])
        ends = np.concatenate([(index[1] + index[2]).cumsum() for index in indices])
        sizes = dict(
            zip(
                ids[ends.argsort()].tolist(),
                np.diff(np.sort(ends), prepend=np.uint64(0)).tolist(),
                strict=True,
            )
        )
    return sizes


def read(folder: Path, spec: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
    """Each id in order, with the bytes that the index names."""
    base = Store(str(folder.resolve())).spec
    details = {"driver": "neuroglancer_uint64_sharded", "metadata": spec, "base": base}
    cache = tensorstore().Context({"cache_pool": {"total_bytes_limit": 1 << 26}})
    store = tensorstore().KvStore.open(details, context=cache).result()
    for key in sorted(store.list().result()):
        yield int.from_bytes(key, "big"), store.read(key, staleness_bound=0).result().value
