"""Public calls go through Triton's own launchers into stubs of the drivers, on each supported Triton and with no GPU.

Our direct launches must arrive just as Triton's do. The stub of AMD's runtime also runs them, in the interpreter.
"""

import dataclasses

import pytest

import stubbed_process
from mxfp4_gemm.runtime.compat import DIRECT_TRITONS

triton = pytest.importorskip("triton")

every_triton = pytest.mark.parametrize("release", DIRECT_TRITONS)
hopper, every_amd_chip = (pytest.mark.parametrize("arch", archs) for archs in (["sm_90"], ["gfx950", "gfx942"]))


@pytest.fixture
def run(tmp_path, arch, release):
    """Runs calls of the vendor's checks, all in one new process."""
    if reason := stubbed_process.why_not(arch, release):
        assert not stubbed_process.OTHERS, reason
        pytest.skip(reason)
    run = stubbed_process.runner(arch, release, tmp_path)
    checks = f"{stubbed_process.vendor_of(arch).name}_checks"
    return lambda *calls: run("; ".join([f"import {checks}", *(f"{checks}.{call}" for call in calls)]))


@hopper
@every_triton
def test_direct_launches_are_tritons_and_a_second_process_compiles_nothing(run):
    run("compare()")
    run("in_another_order()", "outlive_tritons_cache()", "an_unknown_triton_gets_its_own_dispatch()")


@hopper
@every_triton
def test_warmup_compiles_in_other_processes(run):
    run("warm_up()", "a_call_waits_for_what_is_being_compiled()")


@every_amd_chip
@every_triton
def test_the_whole_path_on_rocm(run, arch):
    run("each_product()", "floats()", "experts()", f"large_route({arch!r})", "past_2_gib()")


@pytest.mark.sweep
@every_amd_chip
@every_triton
def test_self_check_passes_on_rocm(run):
    run("self_check()")


@pytest.mark.parametrize("version", ["3.6.0+rocm7.2.0.gitabc", "3.7.1+rocm7.2", "3.8.0+git1234abcd", "3.10.0.dev0"])
def test_the_compiler_gets_only_options_that_it_has_whatever_its_version_says(monkeypatch, version):
    from triton.backends.amd.compiler import HIPOptions

    from mxfp4_gemm.gemm.cdna4.quadrants import order

    monkeypatch.setattr(triton, "__version__", version)
    assert order.options().keys() <= {field.name for field in dataclasses.fields(HIPOptions)}
