"""The launches that sort a layer's picks by expert, on every GPU backend. `gemm/route.py` has the kernels."""

from typing import Any, NamedTuple

import torch

from ..formats.sizes import next_power_of_two
from ..gemm import route
from ..spec.plan import Buffer, Plan, Pointer, Target, chain, strided
from ..spec.problem import ExpertLayer
from . import passes
from .schedule import most_tiles

# Up to so many picks are one chunk, with these warps. The weights have pushed the kernel's code out of every cache, so
# the shortest code is the quickest.
_LONE_CHUNKS = ((128, 4), (512, 8), (2048, 16))
_CHUNK, _CHUNK_WARPS = 256, 4
_FEWEST_BINS = 64  # of a histogram: one for each lane of the widest warp


class Heights(NamedTuple):
    """Of a product's tiles."""

    tallest: int
    step: int  # an expert's last tile runs at the next multiple of this


def id_arguments(layer: ExpertLayer) -> dict[str, Any]:
    """What a kernel needs to find each pick's expert."""
    return dict(
        ids=Pointer(layer.ids.name),
        row_stride=layer.ids.addressing.row_stride,
        column_stride=layer.ids.addressing.column_stride,
        expert_map=strided(layer.expert_map),
        top_k=layer.down.top_k,
        MAPPED=layer.mapped,
    )


def plan(layer: ExpertLayer, target: Target, first: Heights, second: Heights) -> Plan:
    picks, bins = layer.down.rows, max(next_power_of_two(layer.experts), _FEWEST_BINS)
    chunk, warps = next((each for each in _LONE_CHUNKS if picks.most <= each[0]), (_CHUNK, _CHUNK_WARPS))
    chunks = picks.tiles(chunk)
    counts = Pointer("counts") if chunks.most > 1 else None
    common: dict[str, Any] = dict(
        id_arguments(layer),
        warps=warps,
        counts=counts,
        m=picks,
        EXPERTS=layer.experts,
        PADDED_EXPERTS=bins,
        CHUNK=chunk,
    )
    buffers = [Buffer(name=name, shape=(picks,), dtype=torch.int32) for name in ("sources", "places")]
    buffers.append(Buffer(name="live", shape=(1,), dtype=torch.int32))
    steps = []
    if counts:
        buffers.append(Buffer(name=counts.name, shape=(chunks.most + 1, bins), dtype=torch.int32))
        scanning = bins // route.SCANNED_EXPERTS.value
        steps += [
            passes.single(route.count_kernel, target, programs=chunks, **common),
            passes.single(route.scan_kernel, target, scanning, counts=counts, chunks=chunks, PADDED_EXPERTS=bins),
        ]
    placing = passes.single(
        route.route_kernel,
        target,
        programs=picks.tiles(route.OWN_PICKS.value).then(lambda programs: programs + route.TABLES.value),
        sources=Pointer("sources"),
        places=Pointer("places"),
        live=Pointer("live"),
        first_table=Pointer("table"),
        first_size=most_tiles(picks.most, layer.experts, first.tallest),
        first_height=first.tallest,
        first_step=first.step,
        second_table=Pointer("down_table"),
        second_size=most_tiles(picks.most, layer.experts, second.tallest),
        second_height=second.tallest,
        second_step=second.step,
        **common,
    )
    return chain(Plan(buffers=tuple(buffers)), *steps, placing)
