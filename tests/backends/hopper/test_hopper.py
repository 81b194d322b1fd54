"""Every route and tile that Hopper's heuristic can choose, on the GPU."""

import pytest
import torch

import calls
import mxfp4_gemm
import oracle
from mxfp4_gemm import backends
from mxfp4_gemm.backends import tuning

pytest.importorskip("triton")

import hopper_sass
from mxfp4_gemm.backends.hopper.config import Config, most_stages, why_illegal
from mxfp4_gemm.backends.hopper.heuristic import TILES

FP8_ROUTES = [Config("fp8", 64, 256), Config("fp8", 128, 128, splits=2), Config("library")]
fp8_routes = pytest.mark.parametrize("config", FP8_ROUTES, ids=["fp8", "fp8-split", "library"])


def tile_cases():
    """Each tile at each occupancy, then with each other way to decode, then with all of K in one step."""
    for tile in TILES:
        main = "w4a4" if tile.route == "fp8" else "weight_only", "prepared", torch.bfloat16
        config = Config(*tile[:4], resident=tile.most_resident)
        for resident in range(1, tile.most_resident + 1):
            yield config._replace(resident=resident), *main, 2592
        if tile.route == "bf16":
            yield config, "weight_only", "prepared", torch.float16, 2592
            yield config._replace(splits=2), "w4a4", "plain", torch.bfloat16, 2560
            yield config, "w4a4", "shuffled", torch.bfloat16, 2624
        if tile.block_m <= 64:
            yield config._replace(block_k=512, resident=1), *main, 480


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
    config = config._replace(stages=min(most_stages(config, problem), 6))
    assert why_illegal(config, problem, backends.target_for(hopper.device)) is None
    run(config, mode, layout, *calls.operands(m, n, k, dtype))
    ((step, compiled),) = (launch for launch in launches if launch[1].name == "hopper_kernel")
    assert step.arguments["SPEC"].block_m == config.block_m and step.arguments["SPEC"].fp8 == (config.route == "fp8")
    assert not hopper_sass.hazards(hopper_sass.disassemble(compiled))


@pytest.mark.parametrize("tile", [tile for tile in TILES if tile.groups == 2], ids=lambda tile: str(tile[:2]))
@pytest.mark.parametrize("spare_columns", [0, 150])
def test_odd_shapes_with_a_tail(hopper, run, launches, tile, spare_columns):
    """Two rows of tiles fill one wave, and the spare columns are the tail."""
    n = backends.target_for(hopper.device).units // 2 * 128 + spare_columns
    config, mode = Config(*tile[:4], tail=True), "w4a4" if tile.route == "fp8" else "weight_only"
    run(config, mode, "prepared", *calls.operands(tile.block_m + 3, n, 1056))
    assert launches[-1][0].grid[0] == (6 if spare_columns else 0)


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
@pytest.mark.parametrize("x_power, w_power", [(100, -100), (-110, 110), (-50, -50), (50, 50)])
def test_fp8_takes_rows_of_any_size(run, config, x_power, w_power):
    x, data, scales = gaussian()
    x *= 2.0 ** (x_power + torch.arange(77)[:, None] % 9 - 4)
    scales = (scales + (w_power + torch.arange(208)[:, None] % 9 - 4)).to(torch.uint8)
    assert "narrow_x" in run(config, "w4a4", "prepared", x, data, scales)


@fp8_routes
@pytest.mark.parametrize("span", [11, 12, 26, 27, 60])
def test_wide_scales_are_exact_or_leave_fp8(hopper, run, launches, config, span):
    _, data, scales = calls.operands(1, 208, 1312)
    scales[:], scales[:, 1::2], x = 128, 128 - span, torch.eye(1312, dtype=torch.bfloat16)[:77]
    data[:, 32:48], scales[:, 2] = 0x80, 0  # zeros are exact at any scale
    kernels = run(config, "w4a4", "prepared", x, data, scales)
    assert ("narrow_weights" in kernels) == (config.route == "library" and span <= 11)
    if config.route == "fp8":
        assert ("narrow_x" in kernels) == (span <= 26)
    y = calls.multiply("w4a4", "prepared", x, data, scales, device=hopper.device)
    assert torch.equal(y.cpu().double(), oracle.dequantize(data, scales).T[:77])


@pytest.mark.parametrize("dtype", [*calls.HALVES, torch.float32])
@pytest.mark.parametrize("top, span", [(128, 11), (128, 12), (64, 11), (62, 11), (160, 0), (162, 0)])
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
    assert ("rescale" in kernels) == (64 <= top <= 160 and span <= 11 and dtype != torch.float16)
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
