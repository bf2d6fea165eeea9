"""How many ranks there are, and what each does."""

import math
from typing import NamedTuple

from ...errors import InputError
from ...options import EngineOptions
from .sequence import shares


class Degrees(NamedTuple):
    """The axes of the mesh. Ranks that are neighbours along the last talk most."""

    dp: int = 1
    ring: int = 1
    cfg: int = 1
    ulysses: int = 1
    tp: int = 1

    @property
    def world(self) -> int:
        return math.prod(self)

    def __str__(self) -> str:
        used = " x ".join(f"{axis} {size}" for axis, size in self._asdict().items() if size > 1)
        return f"{self.world} ranks: {used}"


def asks_for_ranks(engine: EngineOptions) -> bool:
    counts = (
        engine.num_gpus,
        engine.dp_size,
        engine.tp_size,
        engine.sp_degree,
        engine.ulysses_degree,
        engine.ring_degree,
    )
    return bool(engine.enable_cfg_parallel) or any((count or 1) > 1 for count in counts)


def choose(engine: EngineOptions, launched: int | None, heads: int, guided: bool, no_ring: str = "") -> Degrees:
    """Fill in what the flags leave open. `launched` is the number of ranks, if they are already running.

    `no_ring` is the reason why a ring cannot be used, if there is one.
    """
    if launched and engine.num_gpus not in (None, launched):
        raise InputError(f"--num-gpus is {engine.num_gpus}, but {launched} ranks were launched; it counts all machines")
    ulysses = engine.ulysses_degree
    ring = engine.ring_degree
    dp = engine.dp_size or 1
    tp = engine.tp_size or 1
    cfg = None if engine.enable_cfg_parallel is None else 1 + engine.enable_cfg_parallel
    sequence = engine.sp_degree or (ulysses * ring if ulysses and ring else None)
    named = sequence or (ulysses or 1) * (ring or 1)
    world = launched or engine.num_gpus or dp * tp * (cfg or 1) * named
    spare = world // (dp * tp * named)
    # Guidance splits with almost no traffic, so it gets the first factor of two.
    cfg = cfg or (2 if spare % 2 == 0 and (guided or sequence) else 1)
    sequence = sequence or world // (dp * tp * cfg)
    if not ulysses:
        # Ulysses sends less than a ring, but leaves ranks idle unless the heads divide.
        ulysses = sequence // ring if ring else sequence if no_ring else math.gcd(sequence, *shares(heads, tp))
    degrees = Degrees(dp, ring or sequence // max(ulysses, 1), cfg, ulysses, tp)
    if degrees.world != world or degrees.ring * degrees.ulysses != sequence:
        raise InputError(
            f"these degrees do not make {world} ranks: --num-gpus must be --dp-size x --tp-size x --sp-degree, "
            "times 2 with --enable-cfg-parallel, and --sp-degree must be --ulysses-degree x --ring-degree"
        )
    if degrees.ring > 1 and no_ring:
        raise InputError(f"{no_ring}; use --ulysses-degree in place of --ring-degree")
    shard_layout(engine, world)
    return degrees


def shard_layout(engine: EngineOptions, world: int) -> tuple[int, int] | None:
    """How many copies of the DiT's weights there are, and over how many ranks FSDP spreads each --tp-size share."""
    copies = engine.hsdp_replicate_dim
    shards = engine.hsdp_shard_dim
    if not engine.use_fsdp_inference:
        if (copies or 1) > 1 or (shards or 1) > 1:
            raise InputError("--hsdp-replicate-dim and --hsdp-shard-dim need --use-fsdp-inference")
        return None
    alike = world // (engine.tp_size or 1)
    shards = shards or max(alike // (copies or 1), 1)
    copies = copies or alike // shards
    if copies * shards != alike:
        ranks = "the number of ranks" if alike == world else "the number of ranks over --tp-size"
        raise InputError(f"--hsdp-replicate-dim x --hsdp-shard-dim must be {ranks}, {alike}")
    return copies, shards
