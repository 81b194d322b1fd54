"""Every route and tile that Hopper's heuristic can choose, on the GPU."""

import functools

import pytest
import torch

import calls
import expert_layers
import mxfp4_gemm
import oracle
from backend_fixtures import INTERPRETS, plan_of
from mxfp4_gemm import backends
from mxfp4_gemm.backends import tuning
from mxfp4_gemm.runtime import planning, routine

pytest.importorskip("triton")

import hopper_sass
from mxfp4_gemm.backends.hopper.config import Config, why_illegal
from mxfp4_gemm.backends.hopper.expert_tiles import CHOICES, FEW
from mxfp4_gemm.backends.hopper.heuristic import TILES

FP8_ROUTES = [Config("fp8", 64, 256), Config("fp8", 128, 128, splits=2), Config("library")]
fp8_routes = pytest.mark.parametrize("config", FP8_ROUTES, ids=["fp8", "fp8-split", "library"])


def tile_cases():
    """Each tile at each occupancy, then with each other way to decode, then with all of K in one step."""
    for tile in TILES:
        main = calls.mode_for(tile.route), "prepared", torch.bfloat16
        config = Config(*tile[:4], stages=tile.stages[-1], resident=len(tile.stages))
        for resident, stages in enumerate(tile.stages, 1):
            yield config._replace(resident=resident, stages=stages), *main, 2592
        if "fp8" not in tile.route:
            yield config, "weight_only", "prepared", torch.float16, 2592
            yield config._replace(splits=2), "w4a4", "plain", torch.bfloat16, 2560
            yield config, "w4a4", "shuffled", torch.bfloat16, 2624
            yield config, "w4a8", "prepared", torch.bfloat16, 2592
        if tile.block_m <= 64:
            yield config._replace(block_k=512, resident=1), *main, 480
    for mode, layout in ("weight_only", "prepared"), ("w4a4", "plain"), ("w4a4", "shuffled"):
        yield Config("mma", 16, 256, groups=2, splits=2), mode, layout, torch.bfloat16, 2624


def expert_configs():
    """The heuristic's, and some that only a tuning table would give."""
    yield from (choice.config for choice in CHOICES)
    yield from (
        FEW,
        Config("mma", 8, 512),
        Config("mma", 16, 512),
        Config("mma", 16, 256, groups=2),
        Config("bf16", 16, 256),
    )
    yield from (Config("bf16", 48, 256), Config("bf16", 224, 128, groups=2), Config("fp8_fast", 32, 256, resident=2))


def oracle_for(x, data, scales, quantize_input):
    return oracle.allowed(*oracle.product(x, data, scales, quantize_input), quantize_input, "hopper")


def describe(value):
    return "-".join(map(str, value)) if isinstance(value, Config) else None


@pytest.fixture
def run(hopper, force_config, launches):
    """Checks a call under a config. Returns the names of the kernels that ran."""

    def under(config, mode, layout, x, data, scales, **options):
        layout_name = "tiled" if layout == "prepared" else layout
        force_config(backends.target_for(hopper.device), mode, layout_name, len(x), len(data), x.shape[1], config)
        calls.check(hopper, mode, layout, x, data, scales, **options)
        return [compiled.name.removesuffix("_kernel") for _, compiled in launches]

    return under


@pytest.mark.parametrize("config, mode, layout, dtype, k", list(tile_cases()), ids=describe)
def test_every_tile(hopper, run, launches, config, mode, layout, dtype, k):
    m, n = 2 * config.block_m + 5, 208 if layout == "shuffled" else 203
    problem = tuning.example(mode, "tiled" if layout == "prepared" else layout, m, n, k)
    assert why_illegal(config, problem, backends.target_for(hopper.device)) is None
    run(config, mode, layout, *calls.operands(m, n, k, dtype))
    ((step, compiled),) = (launch for launch in launches if launch[1].name == "hopper_kernel")
    spec = step.arguments["SPEC"]
    assert (spec.block_m, spec.fp8, spec.mma_sync) == (config.block_m, "fp8" in config.route, config.route == "mma")
    assert (compiled.metadata.shared + 1024) * config.resident <= 228 << 10
    assert not hopper_sass.hazards(hopper_sass.disassemble(compiled))


@pytest.mark.parametrize("tile", TILES, ids=lambda tile: "-".join(map(str, tile[:4])))
def test_odd_shapes_under_every_partition(hopper, force_config, tile):
    """One kernel serves them all. x repeats after a count of rows that no tile divides."""
    mode, target = calls.mode_for(tile.route), backends.target_for(hopper.device)
    n, k, period = 3 * 64 * tile.groups - 9, 17 * tile.block_k - 32, 61
    x, data, scales = calls.operands(period, n, k)
    expected, magnitude = oracle_for(x, data, scales, calls.QUANTIZE_INPUT[mode])
    x, weight = hopper.put(x), mxfp4_gemm.prepare_weight(*hopper.put(data, scales))
    wave, kinds = target.units * len(tile.stages) // 3, set()
    partitions = (1, 2, 0), (1, 16, 0), (11, 8, 0), (wave + 2, 1, 0), (wave + 2, 16, 0), (7 * wave // 3, 2, 1)
    for row_tiles, splits, held_waves in partitions:
        m = row_tiles * tile.block_m - 3
        config = Config(*tile[:4], splits=splits, stages=4, resident=len(tile.stages), held_waves=held_waves)
        force_config(target, mode, "tiled", m, n, k, config)
        arguments = plan_of(tuning.example(mode, "tiled", m, n, k), target).launches[-1].arguments
        assert (arguments["SPEC"].block_m, arguments["splits"]) == (tile.block_m, splits)
        kinds.add((arguments["waves"] > 0, arguments["length"] > 17))
        rows = torch.arange(m) % period
        call = functools.partial(
            mxfp4_gemm.matmul, x[rows], weight, quantize_input=calls.QUANTIZE_INPUT[mode], dtype=torch.float32
        )
        y = call()
        assert all(torch.equal(call(), y) for _ in range(3))
        oracle.assert_close(y, expected[rows], magnitude[rows])
    assert kinds >= {(False, False), (True, False), (True, True)}


@torch.no_grad()
@pytest.mark.parametrize("config", list(expert_configs()), ids=describe)
@pytest.mark.parametrize("hidden, inner", [(1056, 1056), (1760, 512)], ids=["long", "panels"])
def test_odd_shapes_at_every_height_in_a_layer_of_experts(hopper, monkeypatch, launches, config, hidden, inner):
    """Gathered and gated, then plain. Experts have no rows, or a last tile just at or just over each height."""
    monkeypatch.setattr(planning, "choose_config", lambda problem, target: config._replace(splits=3))
    product = calls.QUANTIZE_INPUT[calls.mode_for(config.route)]
    heights = [height for height in (8, 16, *range(32, 257, 32)) if height <= config.block_m]
    counts = torch.tensor([0, 2 * config.block_m + 1, *heights, *(height + 1 for height in heights)])
    arguments = expert_layers.layer(experts=len(counts), hidden=hidden, inner=inner, quantize_input=product)
    x, ids, weights = expert_layers.routed(arguments, int(counts.sum()), 1)
    ids[x[:, 0].argsort(), 0] = torch.arange(len(counts)).repeat_interleave(counts)
    y = mxfp4_gemm.Experts(**arguments).to(hopper.device)(*hopper.put(x, ids, weights))
    routine.forget()
    expert_layers.assert_close(y, oracle.experts(x, ids, weights, **arguments), product)
    for compiled in (compiled for _, compiled in launches if compiled.name == "hopper_kernel"):
        assert (compiled.metadata.shared + 1024) * config.resident <= 228 << 10
        assert not hopper_sass.hazards(hopper_sass.disassemble(compiled))


@pytest.mark.parametrize("quantize_input", [False, True, "fp8"])
def test_odd_shapes_at_each_new_m_of_a_size_class(hopper, quantize_input):
    x, data, scales = calls.operands(330, 203, 4128)
    expected, magnitude = oracle_for(x, data, scales, quantize_input)
    weight = mxfp4_gemm.prepare_weight(*hopper.put(data, scales))
    for m in (16, 9, 13, 33, 48, 41, 320, 289, 300):
        y = mxfp4_gemm.matmul(hopper.put(x[:m]), weight, quantize_input=quantize_input, dtype=torch.float32)
        oracle.assert_close(y, expected[:m], magnitude[:m])


@pytest.mark.skipif(INTERPRETS, reason="the interpreter has no streams")
@pytest.mark.parametrize("m", [16, 200])
def test_shared_tiles_on_streams_that_compete_for_the_chip(hopper, m):
    """Programs wait for each other's sums, in scratch that other calls have just used."""
    torch.use_deterministic_algorithms(False)  # its fills would separate the launches
    x, data, scales = calls.operands(m, 2112, 7168)
    problem = tuning.example("weight_only", "tiled", m, 2112, 7168)
    assert plan_of(problem, backends.target_for(hopper.device)).launches[-1].arguments["splits"] > 1
    weight, both = mxfp4_gemm.prepare_weight(*hopper.put(data, scales)), hopper.put(x, 2 * x)
    y = mxfp4_gemm.matmul(both[0], weight, dtype=torch.float32)
    oracle.assert_close(y, *oracle.product(x, data, scales, False))
    streams, results = [torch.cuda.Stream() for _ in range(3)], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # so that all the streams' calls are queued before any starts
            results += [mxfp4_gemm.matmul(both[turn % 2], weight, dtype=torch.float32) for turn in range(60)]
    torch.cuda.synchronize()
    assert (torch.stack(results[::2]) == y).all() and (torch.stack(results[1::2]) == 2 * y).all()


@pytest.mark.parametrize("block_m", [8, 16])
@pytest.mark.parametrize("dtype", calls.HALVES)
def test_odd_shapes_by_mma_with_scales_that_are_not_ordinary(run, launches, block_m, dtype):
    """They take a second multiplication, and fp16 x a second term."""
    x, data, scales = calls.operands(block_m - 1, 203, 2592, dtype)
    scales[:, 3], scales[5, 70] = 3, 255
    run(Config("mma", block_m, 512, splits=2), "weight_only", "prepared", x, data, scales)
    spec = launches[-1][0].arguments["SPEC"]
    assert spec.mma_sync and not spec.moderate_scales and spec.terms == (2 if dtype == torch.float16 else 1)


@pytest.mark.parametrize("block_m, splits", [(16, 1), (96, 1), (256, 1), (256, 2)])
def test_odd_shapes_of_w4a8_whose_sums_are_put_aside(hopper, run, launches, block_m, splits):
    """In one piece, FP8 tensor cores would stop counting the first result's ones at 2^14."""
    config, k = Config("fp8_fast", block_m, 128, groups=2, splits=splits, stages=4), 40992
    x, data, scales = calls.operands(block_m + 5, 131, k)
    x[0] = 1 - 2 * torch.randint(2, (k,), generator=torch.Generator().manual_seed(0))
    data[:1], scales[:1] = oracle.quantize(x[:1])
    run(config, "w4a8", "prepared", x, data, scales)
    assert launches[-1][0].arguments["SPEC"].fp8 and not hopper_sass.hazards(hopper_sass.disassemble(launches[-1][1]))
    assert (calls.multiply("w4a8", "prepared", x, data, scales, device=hopper.device)[0, 0] == k).all()


@pytest.mark.parametrize("mode, route", [("weight_only", "bf16"), ("w4a8", "fp8_fast")])
@pytest.mark.parametrize("rows, mapped", [("inset", True), ("repeated", False), ("overlapping", False)])
def test_odd_shapes_by_the_copy_engine_read_nothing_around_x(hopper, force_config, launches, mode, route, rows, mapped):
    x, data, scales = calls.operands(170, 131, 1312)
    force_config(backends.target_for(hopper.device), mode, "tiled", 170, 131, 1312, Config(route, 96, 128, groups=2))
    x = hopper.put(x)
    x = calls.inset(x) if rows == "inset" else x.as_strided(x.shape, (0 if rows == "repeated" else 64, 1))
    weight, product = mxfp4_gemm.prepare_weight(*hopper.put(data, scales)), calls.QUANTIZE_INPUT[mode]
    y = mxfp4_gemm.matmul(x, weight, quantize_input=product)
    oracle.assert_close(y, *oracle_for(x.cpu(), data, scales, product))
    assert (launches[-1][0].arguments["second_map"] is not None) == (mapped or mode == "w4a8")


def test_w4a8_on_plain_weights(hopper):
    x, data, scales = calls.operands(70, 131, 1312)
    layer = mxfp4_gemm.layers.MXFP4Linear()
    layer.weight, layer.weight_scale, layer.quantize_input = *hopper.put(data, scales), "fp8"
    oracle.assert_close(layer(hopper.put(x)), *oracle.product(x, data, scales, "fp8"))


def gaussian(m=77, n=208, k=1312):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(m, k, generator=generator).bfloat16(), *oracle.quantize(torch.randn(n, k, generator=generator))


@fp8_routes
@pytest.mark.parametrize("dtype", [*calls.HALVES, torch.float32])
def test_odd_shapes_on_fp8_with_outlier_channels(run, config, dtype):
    x, data, scales = gaussian()
    x[:, [5, 700, 1311]] *= 300
    dropped = oracle.small_products(x, data, scales)
    assert "narrow_x" in run(config, "w4a4", "prepared", x, data, scales, dtype=dtype, dropped=dropped)


@fp8_routes
def test_fp8_keeps_13_bits_below_a_runs_largest_and_all_in_other_runs(hopper, run, config):
    x, weights = torch.zeros(77, 1312, dtype=torch.bfloat16), oracle.quantize(torch.ones(208, 1312))
    x[:, 0], x[:, 32:128], x[:, 128] = 1, 2.0**-13, 2.0**-20
    assert "narrow_x" in run(config, "w4a4", "prepared", x, *weights)
    assert (calls.multiply("w4a4", "prepared", x, *weights, device=hopper.device) == 1 + 96 / 2**13 + 2**-20).all()


@fp8_routes
def test_fp8_carries_nan_and_infinity(run, config):
    x, data, scales = gaussian()
    x[0, 0], x[50, 1311], x[76] = float("nan"), float("inf"), 0
    assert "narrow_x" in run(config, "w4a4", "prepared", x, data, scales)


@fp8_routes
@pytest.mark.parametrize("x_power, w_power", [(100, -100), (-110, 110), (-50, -50), (50, 50), (100, -50), (-110, 0)])
def test_fp8_takes_rows_of_any_size(run, config, x_power, w_power):
    x, data, scales = gaussian()
    x *= 2.0 ** (x_power + torch.arange(77)[:, None] % 9 - 4)
    scales = (scales + (w_power + torch.arange(208)[:, None] % 9 - 4)).to(torch.uint8)
    kernels = run(config, "w4a4", "prepared", x, data, scales)
    assert (
        ("narrow_weights" in kernels) == (-50 <= w_power <= 0) if config.route == "library" else "narrow_x" in kernels
    )


@fp8_routes
def test_no_factor_underflows_when_the_rows_scales_lie_far_apart(run, config):
    x, data, scales = gaussian()
    scales[:] = torch.linspace(35, 215, 208).to(torch.uint8)[:, None]
    run(config, "w4a4", "prepared", x, data, scales)


@pytest.mark.parametrize("dtype", [*calls.HALVES, torch.float32])
def test_odd_shapes_with_wide_rows_are_repaired_after_cublas(hopper, run, dtype):
    """x picks out blocks that e4m3 would lose, in the first tile, the last and one between."""
    _, data, scales = calls.operands(1, 2064, 352)
    scales[:], scales[[0, 700, 2063], :2] = 134, 114
    x = torch.eye(352, dtype=torch.bfloat16)[torch.arange(300) % 97] * 2.0 ** (torch.arange(300)[:, None] % 3)
    assert "narrow_weights" in run(Config("library"), "w4a4", "prepared", x.bfloat16(), data, scales, dtype=dtype)
    y = calls.multiply("w4a4", "prepared", x.bfloat16(), data, scales, device=hopper.device, dtype=dtype)
    assert torch.equal(y.cpu(), oracle.product(x, data, scales, False)[0].to(dtype))


@fp8_routes
@pytest.mark.parametrize("span", [11, 12, 26, 27, 60])
def test_wide_scales_are_exact_or_leave_fp8(hopper, run, launches, config, span):
    _, data, scales = calls.operands(1, 208, 1312)
    scales[:], scales[:, 1::2], x = 128, 128 - span, torch.eye(1312, dtype=torch.bfloat16)[:77]
    data[:, 32:48], scales[:, 2] = 0x80, 0  # zeros are exact at any scale
    kernels = run(config, "w4a4", "prepared", x, data, scales)
    assert ("narrow_weights" in kernels) == (config.route == "library" and span <= 26)
    if config.route == "fp8":
        assert ("narrow_x" in kernels) == (span <= 26)
    y = calls.multiply("w4a4", "prepared", x, data, scales, device=hopper.device)
    assert torch.equal(y.cpu().double(), oracle.dequantize(data, scales).T[:77])


@pytest.mark.parametrize("dtype", [*calls.HALVES, torch.float32])
@pytest.mark.parametrize("top, span", [(128, 11), (128, 12), (135, 71), (75, 11), (74, 11), (136, 0), (162, 0)])
def test_odd_shapes_through_cublas_with_one_factor_or_many(hopper, run, top, span, dtype):
    """Rows of x lie inside, across and outside the sizes that share a factor. Each sum has one product, so is exact."""
    _, data, scales = calls.operands(1, 2064, 352)
    scales[:], scales[1::2] = top, top - span
    sizes, x = 2.0 ** torch.arange(-40, 41), torch.zeros(163, 352, dtype=torch.bfloat16)
    x[:81, 5], x[81:162, 351] = 1.5 * sizes, -sizes
    x[:81, 200], x[81:162, 0], data[:, 100], data[:, 0] = 2**20 * sizes, 8 * sizes, 0, 0
    if dtype == torch.float16:
        x[(oracle.product(x, data, scales, True)[0].abs() > 65504).any(1)] = 0
    kernels = run(Config("library"), "w4a4", "prepared", x, data, scales, dtype=dtype)
    assert ("narrow_weights" in kernels) == (top - span >= 64 and top <= 135)
    assert ("rescale" in kernels) == ("narrow_weights" in kernels and dtype != torch.float16)
    y = calls.multiply("w4a4", "prepared", x, data, scales, device=hopper.device, dtype=dtype)
    assert torch.equal(y.cpu(), oracle.product(x, data, scales, True)[0].to(dtype))


@fp8_routes
def test_fp8_keeps_values_of_x_within_2_to_the_26_of_the_largest(hopper, run, config):
    x = torch.zeros(77, 1312, dtype=torch.bfloat16)
    x[:, 1300], x[:, 0], x[:, 1] = (
        2.0 ** torch.arange(-38, 39),
        *(2.0 ** torch.arange(-38, 39) / 2**s for s in (23, 26)),
    )
    weights = oracle.quantize(torch.eye(208, 1312))
    assert "narrow_x" in run(config, "w4a4", "prepared", x, *weights)


@fp8_routes
def test_a_nan_scale_leaves_fp8(run, config):
    x, data, scales = gaussian()
    scales[100, 7] = 255
    assert "narrow_x" not in run(config, "w4a4", "prepared", x, data, scales)


def test_a_row_longer_than_one_step_of_the_fp8_pass(run):
    x, data, scales = gaussian(5, 64, 16416)
    x[:, -1] *= 64
    assert "narrow_x" in run(FP8_ROUTES[0], "w4a4", "prepared", x, data, scales)


@fp8_routes
def test_fp8_takes_leading_dimensions_again_and_again(hopper, force_config, config):
    x, data, scales = gaussian()
    force_config(backends.target_for(hopper.device), "w4a4", "tiled", 77, 208, 1312, config)
    weight, (expected, magnitude) = (
        mxfp4_gemm.prepare_weight(*hopper.put(data, scales)),
        oracle.product(x, data, scales, True),
    )
    for factor in 1, -2, 4:
        y = mxfp4_gemm.matmul(hopper.put(factor * x.view(7, 11, -1)), weight, quantize_input=True)
        oracle.assert_close(y.view(77, 208) / factor, expected, magnitude)


def test_a_bias_leaves_cublas(hopper, force_config):
    x, data, scales = gaussian()
    force_config(backends.target_for(hopper.device), "w4a4", "tiled", 77, 208, 1312, Config("library"))
    weight, bias = mxfp4_gemm.prepare_weight(*hopper.put(data, scales)), torch.arange(208.0)
    y = mxfp4_gemm.matmul(hopper.put(x), weight, quantize_input=True, bias=hopper.put(bias))
    oracle.assert_close(y, *oracle.finish(*oracle.product(x, data, scales, True), bias))
