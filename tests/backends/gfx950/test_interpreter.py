"""The interpreter itself: it computes known values, refuses what it doesn't know, and catches planted faults."""

import re

import numpy as np
import pytest
import torch

import calls
from mxfp4_gemm.backends import cdna4

from . import cases, machine
from .device import mi355x
from .errors import Fault, MissingWait, OutOfBounds, Race, Unsupported

# A kernel with one argument. The body finds its address in s[4:5], the thread's number in v0 and four times that in
# v1. What it leaves in v2 is stored there, one word per thread.
KERNEL = """
    s_load_dwordx2 s[4:5], s[0:1], 0x0
    v_lshlrev_b32_e32 v1, 2, v0
    s_waitcnt lgkmcnt(0)
    {body}
    global_store_dword v1, v2, s[4:5]
    s_endpgm
.Lfunc_end0:
    .amdhsa_kernarg_size 8
    .amdhsa_private_segment_fixed_size 0
    .amdhsa_user_sgpr_count 2
    .amdhsa_user_sgpr_dispatch_ptr 0
    .amdhsa_user_sgpr_queue_ptr 0
    .amdhsa_user_sgpr_kernarg_segment_ptr 1
    .amdhsa_user_sgpr_dispatch_id 0
    .amdhsa_system_sgpr_workgroup_id_x 1
    .amdhsa_system_sgpr_workgroup_id_y 0
    .amdhsa_system_sgpr_workgroup_id_z 0
    .amdhsa_float_round_mode_32 0
    .amdhsa_float_denorm_mode_32 3
    .amdhsa_float_denorm_mode_16_64 3
    .offset: 0
    .size: 8
    .value_kind: global_buffer
"""
THREADS = np.arange(128)


def execute(*lines, words=None, lds_bytes=512, arch="gfx950"):
    """Runs two waves on `words`, which start as 1000, 1001 and so on."""
    words = torch.arange(1000, 1128, dtype=torch.int32) if words is None else words
    text = KERNEL.format(body="\n".join(lines))
    counts = machine.run(text, (1, 1, 1), [0], [("words", "*i32", words)], 2, lds_bytes, arch)
    return words.numpy().view(np.uint32), counts


@pytest.mark.parametrize(
    "lines, expected",
    [
        ("v_mov_b32 v3, 0x44332211; v_perm_b32 v2, 0x88776655, v3, 0x0d0c0401", 0xFF005522),
        ("v_bitop3_b32 v2, 0xf0, 0xcc, 0xaa bitop3:0x6c", 0x6C),
        ("v_bfe_i32 v2, 0xb0, 4, 4", 0xFFFFFFFB),
        ("v_bfrev_b32_e32 v2, 1.0", 0x1FC),
        ("v_mad_i32_i24 v2, 0xffffff, 5, 1", 0xFFFFFFFC),
        ("v_sub_u32_e64 v2, 1, 2 clamp", 0),
        ("v_cvt_pk_bf16_f32 v2, 0x3f808000, 0x3f818000", 0x3F823F80),
        ("v_maximum3_f32 v2, |-4.0|, neg(0.5), 2.0", 0x40800000),
        ("v_mov_b32 v2, -1; v_cvt_scalef32_pk_fp4_f32 v2, 0x40200000, 0xbe800000, 1.0 op_sel:[0,0,0,1]", 0xFF84FFFF),
        ("v_cvt_scalef32_pk_bf16_fp4 v2, 0xf100, 2.0 op_sel:[1,0,0]", 0xC1403F80),
        ("v_mov_b32 v3, 0x8000; v_add_u32_sdwa v2, sext(v3), v0 src0_sel:BYTE_1 src1_sel:DWORD", THREADS - 128),
        ("v_mov_b32_dpp v2, v0 quad_perm:[1,0,3,2] row_mask:0xf bank_mask:0xf", THREADS ^ 1),
        ("v_mov_b32 v2, v0; v_mov_b32 v3, 0; v_permlane32_swap_b32 v2, v3", np.where(THREADS & 32, 0, THREADS)),
        ("v_mov_b32 v2, -1; v_fma_mixlo_f16 v2, 2.0, 0x42000000, 1.0 op_sel:[0,1,0] op_sel_hi:[0,1,0]", 0xFFFF4700),
        ("v_mov_b32 v2, -1; v_fma_mixhi_f16 v2, 2.0, 4.0, neg(1.0)", 0x4700FFFF),
        ("s_add_u32 s6, -1, 2; s_addc_u32 s6, s6, 5; v_mov_b32 v2, s6", 7),
        ("s_bfe_i32 s6, 0x1e, 0x40001; v_mov_b32 v2, s6", 0xFFFFFFFF),
    ],
)
def test_opcode(lines, expected):
    assert (execute(*lines.split(";"))[0] == np.array(expected).astype(np.uint32)).all()


def test_waves_part_at_a_branch_and_the_longest_is_counted():
    words, counts = execute(
        "v_mov_b32 v2, 7",
        "v_cmp_gt_u32_e32 vcc, 10, v0",
        "s_and_saveexec_b64 s[6:7], vcc",
        "s_cbranch_execz .LBB0_1",
        "global_load_dword v2, v1, s[4:5]",
        "s_waitcnt vmcnt(0)",
        ".LBB0_1:",
        "s_or_b64 exec, exec, s[6:7]",
    )
    assert (words == np.where(THREADS < 10, THREADS + 1000, 7)).all()
    assert (counts.instructions, counts.round_trips, counts.bytes_loaded) == (12, 1, 40)


@pytest.mark.parametrize(
    "line, message",
    [
        ("v_sin_f32_e32 v2, v0", "unknown opcode"),
        ("global_atomic_add v1, v0, s[4:5]", "unknown opcode"),
        ("v_add_f32_e64 v2, v0, v0 mul:2", "unknown modifier mul"),
        ("v_mul_f32_e64 v2, v0, v0 clamp", "unknown modifier clamp"),
        ("v_mov_b32 v2, src_shared_base", "unknown modifier src_shared_base"),
        (";;#ASMSTART", "inline assembly"),
    ],
)
def test_the_unknown_is_refused_even_where_it_never_runs(line, message):
    with pytest.raises(Unsupported, match=message):
        execute("s_branch .LBB0_1", line, ".LBB0_1:")


def test_a_trap_is_a_fault():
    with pytest.raises(Fault, match="unreachable"):
        execute("s_trap 2")


# Each wave passes its words to the other through LDS, and then writes there again.
EXCHANGE = {
    "wave": "v_readfirstlane_b32 s6, v1",
    "m0": "s_mov_b32 m0, s6",
    "load": "global_load_lds_dword v1, s[4:5]",
    "wait for the load": "s_waitcnt vmcnt(0)",
    "barrier after the load": "s_barrier",
    "other": "v_xor_b32 v3, 0x100, v1",
    "read": "ds_read_b32 v2, v3",
    "wait for the read": "s_waitcnt lgkmcnt(0)",
    "barrier after the read": "s_barrier",
    "write": "ds_write_b32 v1, v0",
}


def test_an_exchange_through_lds():
    assert (execute(*EXCHANGE.values())[0] == 1000 + (THREADS ^ 64)).all()
    with pytest.raises(OutOfBounds, match="LDS"):
        execute(*EXCHANGE.values(), lds_bytes=508)


@pytest.mark.parametrize(
    "removed, fault",
    [
        ("wait for the load", MissingWait),
        ("barrier after the load", Race),
        ("wait for the read", Race),  # which may then come after the barrier
        ("barrier after the read", Race),
    ],
)
def test_each_wait_and_barrier_of_the_exchange_is_missed(removed, fault):
    with pytest.raises(fault):
        execute(*(line for name, line in EXCHANGE.items() if name != removed))


def test_what_is_read_from_lds_must_be_waited_for():
    with pytest.raises(MissingWait):
        execute("ds_read_b32 v2, v1")


def test_a_wait_covers_only_the_older_loads():
    loads = "global_load_dword v3, v1, s[4:5]", "global_load_dword v4, v1, s[4:5]", "s_waitcnt vmcnt(1)"
    assert (execute(*loads, "v_mov_b32 v2, v3")[0] == 1000 + THREADS).all()
    with pytest.raises(MissingWait):
        execute(*loads, "v_mov_b32 v2, v4")


@pytest.mark.parametrize("view", [lambda words: words[:127], lambda words: words[::2]], ids=["end", "gaps"])
def test_a_view_owns_only_its_own_elements(view):
    with pytest.raises(OutOfBounds, match="outside `words`"):
        execute("v_mov_b32 v2, 0", words=view(torch.zeros(256, dtype=torch.int32)))


def _run_ragged_gemm(edit=None):
    with mi355x(edit):
        calls.multiply("w4a4", "shuffled", *calls.operands(5, 48, 1344), place=calls.inset)


def test_the_kernel_that_faults_are_planted_in_is_sound():
    cases.check("w4a4", "shuffled", *calls.operands(5, 48, 1344), place=calls.inset)


def test_a_mask_dropped_from_the_loads_is_caught(monkeypatch):
    plan = cdna4.plan

    def unmasked(*arguments):
        result = plan(*arguments)
        result.launches[0].arguments["LOOP"] = result.launches[0].arguments["LOOP"]._replace(overruns=False)
        return result

    monkeypatch.setattr(cdna4, "plan", unmasked)
    with pytest.raises(OutOfBounds, match="load"), mi355x():
        # A shape of its own, since plans are cached.
        calls.multiply("w4a4", "plain", *calls.operands(5, 47, 1344), place=calls.inset)


def test_a_mask_dropped_from_the_store_is_caught():
    """Triton masks a buffer store by choosing an offset that is out of range. Here the real offset always wins."""

    def unmask(text):
        before, _, after = text.rpartition("v_mfma")
        return before + "v_mfma" + re.sub(r"v_cndmask_b32_e\d+ (v\d+), \S+, (v\d+), .*", r"v_mov_b32 \1, \2", after)

    with pytest.raises(OutOfBounds, match=r"outside `output\.y\.pointer`.*store"):
        _run_ragged_gemm(unmask)


@pytest.mark.parametrize("counter", ["vmcnt", "lgkmcnt"])
def test_a_removed_wait_is_caught(counter):
    """The last wait on each counter goes. Loads in flight hold the right data here, so only the check can notice."""

    def remove(text):
        *_, last = re.finditer(rf"{counter}\(\d+\)", text)
        return text[: last.start()] + text[last.end() :]

    with pytest.raises(MissingWait):
        _run_ragged_gemm(remove)


def test_removed_barriers_are_caught():
    with pytest.raises(Race):
        _run_ragged_gemm(lambda text: text.replace("s_barrier", "s_nop 0"))


def test_what_a_kernel_leaves_unwritten_is_poison():
    with mi355x(lambda text: re.sub(r"buffer_store.*", "s_nop 0", text)):
        partials = calls.multiply(
            "w4a4", "shuffled", *calls.ones(4, 64, 1024), config={"NUM_KSPLIT": 2}, skip_reduce=True
        )
    assert partials.shape == (2, 4, 64) and partials.isnan().all()


@pytest.mark.parametrize("arch, size", [("gfx950", 160 * 1024), ("gfx942", 64 * 1024)])
def test_more_lds_than_the_chip_has_is_a_fault(arch, size):
    assert (execute("v_mov_b32 v2, 7", lds_bytes=size, arch=arch)[0] == 7).all()
    with pytest.raises(Fault, match="LDS"):
        execute(lds_bytes=size + 4, arch=arch)
