"""The real `kernels` loader, on local builds and against a hub on the loopback interface."""

import pytest

import build
from loopback_hub import serve
from outside import copy_checkout, needs_module, pose_as, run_python

pytestmark = needs_module("kernels")

GET_KERNEL = """
    import kernels, main_job, pathlib
    mx = kernels.get_kernel("org/mxfp4-gemm", version=1, trust_remote_code=True)
    main_job.check_gemm(mx)
    assert mx._ops.add_op_namespace_prefix("op") == f"{mx.__name__}::op"
    print(pathlib.Path(mx.__file__).parent.name)
"""
LOAD_LOCAL = """
    import kernels, main_job, pathlib
    mx = kernels.get_local_kernel(pathlib.Path("build"))
"""


@pytest.mark.parametrize("backend", ["rocm", "cuda", "cpu"])
def test_get_kernel_fetches_one_variant_and_then_works_offline(backend, tmp_path):
    files = {f"build/{name}": data for name, data in build.read_folder(build.build(tmp_path / "built")).items()}
    variant = f"torch-{backend}"

    with serve("org/mxfp4-gemm", "v1", files) as hub:
        online = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        assert run_python(pose_as(backend), GET_KERNEL, cwd=tmp_path, **online) == variant
    assert hub.downloaded == {name for name in files if name.startswith(f"build/{variant}/")}

    assert run_python(pose_as(backend), GET_KERNEL, cwd=tmp_path, HF_ENDPOINT=hub.url, HF_HUB_OFFLINE="1") == variant


def test_two_builds_share_a_process(tmp_path):
    for name in ("old", "new"):
        root = copy_checkout(tmp_path / name)
        with (build.package_dir(root) / "__init__.py").open("a") as source:
            source.write(f"\nRELEASE = {name!r}\n")
        build.build(root=root)

    # Eager calls skip the dispatcher, so it takes a trace to see which build's ops a call reaches.
    script = """
        import kernels, main_job, pathlib, torch
        from torch.fx.experimental.proxy_tensor import make_fx

        builds = [kernels.get_local_kernel(pathlib.Path(name, "build")) for name in ("old", "new")]
        for mx in builds:
            def traced(gemm):
                def call(*operands):
                    graph = make_fx(lambda *tensors: gemm(*tensors))(*operands)
                    namespaces = {getattr(node.target, "namespace", "aten") for node in graph.graph.nodes}
                    assert namespaces - {"aten"} == {mx.__name__}, namespaces
                    return graph(*operands)
                return call

            main_job.check_gemm(mx)
            main_job.check_gemm(mx, wrap=traced)
        print(*(mx.RELEASE for mx in builds))
    """
    assert run_python(script, cwd=tmp_path) == "old new"


def test_running_the_package_leaves_its_digest_intact(tmp_path):
    output = build.build(tmp_path / "build")
    before = build.read_folder(output)
    job = """
        import torch
        for device in {"cpu", "cuda" if torch.cuda.is_available() else "cpu"}:
            main_job.check_gemm(mx, device)
            main_job.check_gemm(mx, device, preshuffled=True)
    """
    run_python(LOAD_LOCAL, job, cwd=tmp_path, PYTHONDONTWRITEBYTECODE="")
    assert build.read_folder(output) == before

    # The loader hashes a local build every time, so it now gives its own verdict, and would notice a change.
    reload = """
        (pathlib.Path(mx.__file__).parent / "stray.json").write_text("{}")
        try:
            kernels.get_local_kernel(pathlib.Path("build"))
        except RuntimeError as error:
            print(repr(error))
    """
    assert "do not match the digest" in run_python(LOAD_LOCAL, reload, cwd=tmp_path)


def test_the_cpu_path_needs_neither_triton_nor_numpy(tmp_path):
    build.build(tmp_path / "build")
    hide = """
        import sys
        sys.modules["triton"] = sys.modules["numpy"] = None
    """
    job = """
        main_job.check_gemm(mx)
        main_job.check_gemm(mx, preshuffled=True)
        print(mx.backends.name_for(torch.device("cpu")))
    """
    assert run_python(hide, pose_as("cpu"), LOAD_LOCAL, job, cwd=tmp_path) == "cpu"


@needs_module("triton")
def test_importing_any_module_queries_no_device(tmp_path):
    build.build(tmp_path / "build")
    watch = """
        import pkgutil, sys, torch, triton

        queries = []

        def watched(query):
            def call(*args, **kwargs):
                queries.append((sys._getframe(1).f_code.co_filename, query.__name__))
                return query(*args, **kwargs)
            return call

        for name in "is_available device_count current_device get_device_capability get_device_properties".split():
            setattr(torch.cuda, name, watched(getattr(torch.cuda, name)))
    """
    # With no GPU in sight, asking Triton for its driver raises, and so needs no watching.
    import_all = """
        for module in pkgutil.walk_packages(mx.__path__, f"{mx.__name__}."):
            __import__(module.name)
        print([(file, name) for file, name in queries if file.startswith(mx.__path__[0])])
    """
    assert run_python(pose_as("cpu"), watch, LOAD_LOCAL, import_all, cwd=tmp_path) == "[]"
