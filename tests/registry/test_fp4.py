"""MXFP4 and NVFP4 on tensor cores: the quantiser, `tcgen05` and `mma_fp4`."""

import itertools
import re
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from support.enrolment import steps_for
from support.kernels import validated
from support.oracles.catalogue import all_cases
from support.profiles import uncounted
from support.quantised import fast_path_counters, gguf_weights, run_on
from support.wgmma import label, wgmma_plan
from tilesweep.analysis.model import predict
from tilesweep.compiler import sass
from tilesweep.errors import Rejected
from tilesweep.multiply.planning import Activations, CallPlanner
from tilesweep.multiply.weights import WeightsForm
from tilesweep.ops.matmul import Problem, fp4
from tilesweep.registry.catalog import kernel_named
from tilesweep.registry.selection import select
from tilesweep.spec.case import Case, Fill
from tilesweep.spec.settings import Settings
from tilesweep.spec.target import DEVICES
from tilesweep.spec.types import WeightFormat
from tilesweep.stages.build import build, build_cuda
from tilesweep.validation.run import check_cases

LARGE = (4096, 4096, 4096)
TARGETS = {"tcgen05": "b200", "mma_fp4": "rtx5090"}
STEPS = steps_for({"dtype": "f16"})
slow = pytest.mark.slow


def fp4_plan(kernel, weights, shape=LARGE, **values):
    return wgmma_plan(*shape, kernel=kernel, target=TARGETS[kernel], weights=weights, **values)


def named(value):
    return re.sub(r"epilogue=\[.*\]", "steps", label(value)) if isinstance(value, dict) else str(value)


@pytest.mark.parametrize("weights", fp4.GROUPS)
def test_auto_takes_fp4_tensor_cores_for_many_rows(weights):
    def chosen(target):
        problems = (Problem.of(m, 4096, 4096, weights=weights) for m in (8, 32, 33, 4096))
        return [select(problem, DEVICES[target], Settings())[0].name for problem in problems]

    for kernel, target in (*TARGETS.items(), ("mma", "h100")):
        assert chosen(target) == ["gemv", "mma", kernel, kernel]


@pytest.mark.parametrize("kernel", TARGETS)
def test_a_call_from_python_gets_them_only_by_name(kernel):
    backend = SimpleNamespace(target=lambda: DEVICES[TARGETS[kernel]], on_host=False)
    a = Activations(backend, (512, 256), "float16")
    b = WeightsForm(backend, (), 256, 256, None, weights=WeightFormat.MXFP4)
    plans = (CallPlanner(each, Settings()).packed_for(a, b)[0] for each in (None, kernel_named(kernel)))
    assert [plan.kernel for plan in plans] == ["mma", kernel]


@pytest.mark.parametrize(
    ("kernel", "weights", "values", "text"),
    [
        ("tcgen05", "nvfp4", {"tile_n": 64}, "for nvfp4 weights.* the nearest is 128x128x64"),
        ("tcgen05", "mxfp4", {"tiles_k": 3}, "make partition_size.k 4"),
        ("tcgen05", "nvfp4", {"tile_n": 128, "tiles_m": 3, "tiles_k": 9}, "1024 columns of tensor memory"),
        ("mma_fp4", "mxfp4", {"tiles_k": 1}, "make partition_size.k 2"),
        ("mma_fp4", "nvfp4", {"tile_k": 16}, "tile_size is 16x8x64"),
        ("mma_fp4", "q4_0", {}, "it takes mxfp4, nvfp4"),
    ],
    ids=named,
)
def test_a_refusal_gives_the_way_out(kernel, weights, values, text):
    with pytest.raises(Rejected, match=text):
        fp4_plan(kernel, weights, **values)


def test_a_second_set_of_accumulators_leaves_room_for_the_scales():
    def sets_and_columns(n):
        source = fp4_plan("tcgen05", "nvfp4", tile_n=n).program.source
        return tuple(map(int, re.findall(r"k(?:AccumulatorSets|TensorColumns) = (\d+)", source)))

    assert [sets_and_columns(128), sets_and_columns(256)] == [(2, 512), (1, 512)]


@pytest.mark.parametrize(("weights", "worst", "usual"), [("mxfp4", 1 / 4, 0.116), ("nvfp4", 0.18, 0.095)])
def test_the_references_quantiser_gives_the_nearest_e2m1_at_any_magnitude(weights, worst, usual):
    weights, rng = WeightFormat(weights), np.random.default_rng(0)
    a = np.ldexp(rng.standard_normal((9, 256), np.float32), np.arange(-100, 101, 25)[:, None]).astype(float)
    groups, kept = (x.reshape(-1, fp4.GROUPS[weights]) for x in (a, fp4.fp4_activations(a, weights)))
    assert (np.abs(kept - groups) <= worst * np.abs(groups).max(axis=1, keepdims=True)).all()

    def fits(largest_code):
        scales = np.abs(kept).max(axis=1, keepdims=True) / largest_code
        return ((groups / scales).astype(ml_dtypes.float4_e2m1fn).astype(float) * scales == kept).all(axis=1)

    assert (fits(3) | fits(4) | fits(6)).all()
    assert fp4.usual_loss(weights) == pytest.approx(usual, abs=5e-4)  # as the manual says

    whole = fp4.lossless(rng.choice([-2.0, -1, 1, 2], (3, 256)), weights, rng)
    assert np.array_equal(fp4.fp4_activations(whole, weights), whole)


@pytest.mark.parametrize(
    ("kernel", "weights"),
    [
        ("mma_fp4", "nvfp4"),
        *(
            pytest.param(*each, marks=slow)
            for each in (("mma_fp4", "mxfp4"), ("tcgen05", "nvfp4"), ("tcgen05", "mxfp4"))
        ),
    ],
)
def test_rows_of_any_magnitude_agree_with_the_gguf_package_and_nan_stays_in_its_row(kernel, weights):
    plan, rng = fp4_plan(kernel, weights, (9, 40, 192), dtype="f32"), np.random.default_rng(0)
    a = np.ldexp(rng.standard_normal((9, 192)), np.array([0, 100, -100, 20, -20, 0, 0, 0, 0])[:, None])
    a[5], a[6, 64:], a[7, 100], a[8, 3] = 0, 0, np.nan, -np.inf
    blocks = plan.problem.format.random(40, 192, rng)
    if weights == "nvfp4":  # scales that gguf reads as 0, and without their top bit
        blocks[0, 0], blocks[1, 1] = 0x7F, 0xB8
    inputs, arrays = run_on(plan, a, blocks)
    out, a, b = arrays["out"][0], inputs["a"][0, :7].astype(float), gguf_weights(blocks, plan.problem.weights)

    assert np.isnan(out[7:]).all()
    kept = fp4.fp4_activations(a, plan.problem.weights)
    assert (np.abs(out[:7] - kept @ b.T) <= 1e-6 * np.abs(kept) @ np.abs(b.T)).all()
    assert (np.linalg.norm(out[:7] - a @ b.T, axis=1) <= 0.2 * np.linalg.norm(a @ b.T, axis=1)).all()


@pytest.mark.parametrize(
    ("kernel", "weights", "values"),
    [
        ("tcgen05", "mxfp4", {"tile_n": 256, "two_sm": True, "epilogue": ["bias", "mul_unicast"]}),
        *(
            pytest.param(*each, marks=slow)
            for each in (
                ("tcgen05", "nvfp4", {"two_sm": True, "cluster_m": 4, "cluster_n": 2, "blocks": 8}),
                ("tcgen05", "nvfp4", {"stream_k": True, "blocks": 10, "two_sm": True, "tiles_k": 1}),
                ("tcgen05", "nvfp4", {"tiles_m": 2, "tiles_k": 3, "warp_specialized": False}),
                ("tcgen05", "mxfp4", {"workers_n": 2, "cluster_m": 2, "two_sm": False, "tiles_k": 2}),
                ("tcgen05", "nvfp4", {"tiles_n": 2, "k_slices": 2, "tma_store": False}),
                ("mma_fp4", "nvfp4", {"k_slices": 3, "tiles_m": 3, "tiles_n": 3, "tiles_k": 1}),
                ("mma_fp4", "nvfp4", {"k_slices": 9, "fuse_reduction": True, "tiles_k": 1}),
                # Every epilogue op, and every store.
                *(
                    (kernel, "nvfp4", {"epilogue": list(STEPS[first::5]), "out_dtype": store})
                    for first, (store, kernel) in enumerate(
                        zip(kernel_named("mma_fp4").stores, itertools.cycle(TARGETS))
                    )
                ),
            )
        ),
    ],
    ids=named,
)
def test_ragged_batches_are_exact_and_free_of_races(kernel, weights, values):
    small = {"tile_n": 128, "prefetch": 1, "persistent": True} if kernel == "tcgen05" else {}
    shape = (261, 272, 608, 2) if small else (70, 75, 608, 2)
    plan = fp4_plan(kernel, weights, (*shape[:2], 608 - 32 * (weights == "nvfp4"), 2), **small | values)
    target = replace(plan.target, sms=plan.choices.blocks or 2)  # so that a block takes several tiles
    findings = check_cases(
        "emulator",
        [Case(kernel_named(kernel).reshape(plan, plan.problem.shape, target), Fill.INTEGERS)],
        build(plan),
    )
    assert not findings.failure
    assert not any(counters.findings for counters in findings.counters[0])


@slow
def test_the_result_states_the_loss():
    result = validated("tcgen05", Problem.of(256, 256, 512, weights="nvfp4"), target="b200")
    assert result.metrics["validate.activation_loss"] == fp4.usual_loss(WeightFormat.NVFP4)
    (warning,) = result.warnings
    assert "quantises activations to nvfp4, which changes normal ones by 9.5%" in warning


@slow
@pytest.mark.parametrize(
    ("kernel", "weights", "wanted"),
    [
        ("tcgen05", "mxfp4", ["UTCOMMA.2CTA", "UTCCP.T.S.2CTA.4x32dp128bit", "UTMALDG", "UTMASTG"]),
        ("tcgen05", "nvfp4", ["UTCOMMA.2CTA.4X", "UTCCP.T.S.2CTA.4x32dp128bit", "UTMALDG", "UTMASTG"]),
        ("mma_fp4", "mxfp4", ["OMMA.SF.16864.F32.E2M1.E2M1.E8", "LDSM", "LDGSTS.E.BYPASS.LTC128B.128"]),
        ("mma_fp4", "nvfp4", ["OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X", "LDSM", "LDGSTS.E.BYPASS.LTC128B.128"]),
    ],
    ids=["tcgen05-mxfp4", "tcgen05-nvfp4", "mma_fp4-mxfp4", "mma_fp4-nvfp4"],
)
def test_the_fast_path(kernel, weights, wanted):
    plan = fp4_plan(kernel, weights, dtype="bf16", epilogue=["bias", "silu", "mul_unicast"])
    fast_path_counters(plan, wanted, (plan.tile.m, plan.tile.n, 1024))
    binary, quantiser = build_cuda(plan), plan.launches[0].entry
    assert not re.search(r"C75\d\d|warning|Performance Loss", binary.log)
    assert binary.resources(quantiser).local_bytes == 0
    used = " ".join(sass.opcodes(binary.cubin, quantiser))
    assert "LDG.E.128" in used and "F2FP.SATFINITE.E2M1" in used


@pytest.mark.parametrize(("kernel", "speed"), [("tcgen05", 4), ("mma_fp4", 8)])
def test_the_model_takes_the_rate_and_the_bytes_of_fp4(kernel, speed):
    plan = fp4_plan(kernel, "nvfp4")
    narrow = predict(uncounted(plan, registers=128))
    wide = predict(uncounted(kernel_named("mma").plan(plan.problem, plan.target), registers=128))
    assert narrow.roofline_us == pytest.approx(wide.roofline_us / speed)
    assert narrow.roofline_us < narrow.time_us < wide.time_us / 3
    assert narrow.main.usage.l2_bytes < wide.main.usage.l2_bytes / 1.8


@pytest.mark.oracle
def test_they_use_only_forms_that_an_oracle_has():
    def forms(ptx):
        """An MMA's kind is apart from its number of blocks. An mma.sync has its selectors of scales."""
        ptx = ptx.replace("block16", "scale_vec::4X").replace("block32", "scale_vec::2X")
        found = re.findall(r"tcgen05\.cp\S*|tcgen05\.mma\.cta_group::\d(?=\S*block_scale)|kind::mxf4\S*", ptx)
        found += re.findall(r"cvt\S*\.(?:e2m1|e4m3)x2\.f32", ptx)
        return {*found, *re.findall(r"\{\d,\d\}", ptx.replace(" ", ""))}

    names = [name for name in all_cases() if re.search("(sm100|triton).*fp4$|narrow_floats", name)]
    pinned = set().union(*(forms(all_cases()[name]().ptx) for name in names))
    settings = ("tcgen05", {"two_sm": False}), ("tcgen05", {"two_sm": True}), ("mma_fp4", {})
    for (kernel, values), weights in itertools.product(settings, fp4.GROUPS):
        ours = forms(build_cuda(fp4_plan(kernel, weights, **values)).ptx)
        assert len(ours) >= 3 and not ours - pinned
