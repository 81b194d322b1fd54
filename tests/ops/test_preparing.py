"""A stack is laid out a piece at a time, whatever its number of experts."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mxfp4_gemm.formats import prepared

every_layout = pytest.mark.parametrize("layout", prepared.LAYOUTS[1:], ids=lambda layout: layout.name)
PLACES = {"contiguous": lambda part: part, "strided": lambda part: part.mT.contiguous().mT}


class Ops(TorchDispatchMode):
    """Counts torch's ops, and notes the bytes of each storage that they make."""

    def __init__(self):
        super().__init__()
        self.count, self.made = 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.count += 1
        if not any(returned.alias_info for returned in op._schema.returns):
            self.made += [leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        return result


def stack(experts, n, k):
    generator = torch.Generator().manual_seed(0)
    data = torch.randint(256, (experts, n, k // 2), dtype=torch.uint8, generator=generator)
    return data, torch.randint(120, 128, (experts, n, k // 32), dtype=torch.uint8, generator=generator)


def round_trip(parts, layout):
    with Ops() as ops:
        unpacked = prepared.unpack(*prepared.pack(*parts, layout))
    assert all(map(torch.equal, unpacked, parts))
    return ops


@every_layout
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("n", [48, 64])
def test_more_small_experts_take_no_more_ops(layout, place, n):
    few, many = (round_trip([*map(PLACES[place], stack(experts, n, 192))], layout) for experts in (2, 200))
    assert 0 < many.count <= few.count


@every_layout
@pytest.mark.parametrize("shape", [(150, 16, 1024), (40, 64, 1024), (2, 1296, 1024)])
def test_only_the_results_are_much_larger_than_a_chunk(monkeypatch, layout, shape):
    monkeypatch.setattr(prepared, "_CHUNK_BYTES", chunk := 1 << 17)
    data, scales = stack(*shape)
    packed = prepared.pack(data, scales, layout)[:2]
    results = sorted(part.nbytes for part in (data, scales, *packed) if part.nbytes > 2 * chunk)
    assert sorted(size for size in round_trip((data, scales), layout).made if size > 2 * chunk) == results


@pytest.mark.parametrize("expert", [0, 17, 39])
@pytest.mark.parametrize("fault", ["a positive row", "a negative row", "shared signs", None])
@pytest.mark.parametrize("n", [24, 64])
def test_one_experts_signs_count_for_the_stack(expert, fault, n):
    data, scales = stack(40, n, 2048)
    if fault == "shared signs":
        data[expert] = data[expert] & 0x77 | data[expert, 0] & 0x88
    elif fault:
        data[expert, -1] = 0x11 if "positive" in fault else 0xFF
    assert prepared.pack(data, scales, prepared.TILED)[2].mixed_signs == (fault is None)
