"""Each setting that a kernel offers changes its code or launch as intended, and the result stays right."""

import functools
import re
from dataclasses import replace

import pytest

from support.enrolment import COSTLY_KERNELS, CUDA_KERNELS, example_problem, home, plans_apart_in
from support.kernels import check_shapes
from tilesweep.errors import Rejected
from tilesweep.ops.matmul import Shape
from tilesweep.registry.catalog import kernel_named
from tilesweep.spec.case import Case, Fill
from tilesweep.spec.settings import KEYS, Settings
from tilesweep.stages.build import build_cuda
from tilesweep.validation.cases import sample_regions
from tilesweep.validation.run import check_cases

ARITHMETIC = r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync|dp4a|fma\.rn)"
LOADS = r"\b(?:ld\.global|cp\.async\.c|cp\.async\.bulk|prefetch\.global)"
LARGE = Shape(2048, 4096, 4096, 4)


class Run:
    """A plan that has been built, and found right on two batches of a ragged problem."""

    def __init__(self, plan):
        self.plan, self.binary, self.launch = plan, build_cuda(plan), plan.main_launch
        shape = plan.problem.shape._replace(batch=2)
        self.counters = check_shapes(plan, [shape], [Fill.NORMAL]).counters[0][plan.main]
        self.large = kernel_named(plan.kernel).reshape(plan, LARGE, replace(plan.target, sms=2**24))

    @functools.cached_property
    def ptx(self):
        return self.binary.ptx.split(f".entry {self.launch.entry}(")[1].split(".entry ")[0]

    def count(self, pattern):
        return len(re.findall(pattern, self.ptx))

    @property
    def loop_turns(self):
        return sum(site.executions for site in self.counters.branches if site.backward)


def covers_more(size):
    def check(low, high):
        assert getattr(high.plan.tile, size) > getattr(low.plan.tile, size)
        assert high.large.main_launch.blocks < low.large.main_launch.blocks
        assert high.count(ARITHMETIC) > low.count(ARITHMETIC) or wider_instruction(high) > wider_instruction(
            low
        )

    return check


def wider_instruction(run):
    if products := run.counters.tcgen05_flops:  # its shape is in a register
        return products / run.counters.mix["tensor"]
    return max(map(int, re.findall(r"wgmma\.mma_async\S*\.m64n(\d+)", run.ptx)), default=0)


def adds_workers(low, high):
    assert high.launch.threads > low.launch.threads
    assert high.large.main_launch.blocks < low.large.main_launch.blocks


def steps_further(low, high):
    assert high.plan.tile.k > low.plan.tile.k
    assert high.count(ARITHMETIC) * high.launch.threads > low.count(ARITHMETIC) * low.launch.threads


def repeats_stages(low, high):
    assert high.large.main_launch.blocks < low.large.main_launch.blocks
    assert (high.plan.tile, high.launch.threads) == (low.plan.tile, low.launch.threads)


def loads_wider(char4, int4):
    wide = r"cp\.async\.c\S+ [^;]*\], 16|ld\.global\S*\.v4\.[buf]32|ld\.global\S*\.v2\.[bu]64"
    assert int4.count(wide) > char4.count(wide)
    assert int4.counters.global_load_requests < char4.counters.global_load_requests


def unrolls(low, high):
    assert high.count(ARITHMETIC) >= 2 * low.count(ARITHMETIC)


def predicates(off, on):
    def guards(run):
        return sum(site.executions for site in run.counters.branches if not site.backward)

    assert guards(on) < guards(off)


def runs_ahead(near, far):
    assert far.plan.stages > near.plan.stages
    assert far.count(LOADS) > near.count(LOADS) or far.launch.shared_bytes > near.launch.shared_bytes


def bounds_registers(low, high):
    blocks, resources = high.plan.choices.target_blocks, high.binary.resources(high.launch.entry)
    assert f".minnctapersm {blocks}" in high.ptx and f".minnctapersm {blocks}" not in low.ptx
    assert (
        high.plan.target.resident_blocks(high.launch.threads, resources.registers, high.launch.shared_bytes)
        >= blocks
    )


def stages_in_shared(off, on):
    assert on.counters.shared_wavefronts > off.counters.shared_wavefronts
    assert on.counters.global_load_requests < off.counters.global_load_requests


def splits_k(whole, split):
    assert split.large.main_launch.blocks == whole.large.main_launch.blocks * split.plan.choices.k_slices
    assert len(split.plan.launches) == len(whole.plan.launches) + (not split.plan.choices.fuse_reduction)


def fuses_reduction(apart, fused):
    assert [len(run.plan.launches[run.plan.main :]) for run in (apart, fused)] == [2, 1]
    assert fused.launch.grid == apart.launch.grid
    assert fused.count(r"ld\.shared::cluster|atom\.") > 0 == apart.count(r"ld\.shared::cluster|atom\.")


def reorders(first, second):
    """Where the host knows which blocks make a tile, those blocks alone must make it."""
    assert first.ptx != second.ptx
    for run in (first, second):
        stage = run.plan.tile
        plan = kernel_named(run.plan.kernel).reshape(run.plan, Shape(3 * stage.m + 1, 19 * stage.n, 256))
        if regions := sample_regions(plan):
            assert not check_cases(
                "emulator", [Case(plan, regions=regions)], {plan.program: run.binary}
            ).failure


def persists(off, on):
    def blocks(run):
        return kernel_named(run.plan.kernel).reshape(run.plan, LARGE).main_launch.blocks

    assert (
        blocks(on) <= on.plan.target.sms * on.plan.target.blocks_per_sm < blocks(off)
        and blocks(on) < blocks(off) / 4
    )


def specialises(off, on):
    assert on.launch.threads > off.launch.threads


def clusters(low, high):
    assert high.count(r"multicast::cluster") > low.count(r"multicast::cluster")


def stores_in_bulk(off, on):
    bulk_store = r"cp\.async\.bulk\.tensor\S*\.global\.shared"
    assert on.count(bulk_store) > 0 == off.count(bulk_store)


def fuses_quantiser(apart, fused):
    assert (len(apart.plan.launches), len(fused.plan.launches)) == (2, 1)
    assert fused.count(r"\brcp\.") > 0 == apart.count(r"\brcp\.")


def launches_early(off, on):
    assert on.launch.dependent and not off.launch.dependent
    assert on.count(r"griddepcontrol\.wait") > 0 == off.count("griddepcontrol")


def evicts_first(off, on):
    hinted = r"ld\.global\.cs|L2::cache_hint"
    assert on.count(hinted) > 0 == off.count(hinted)


def staggers(off, on):
    assert on.launch.threads == (2 * on.plan.choices.scheme.workers + 1) * 128 > off.launch.threads
    assert on.count(r"mbarrier\.try_wait") == off.count(r"mbarrier\.try_wait") + 1


def streams_k(off, on):
    """One tile with a long K keeps several blocks busy, in the same launch."""
    one_tile = Shape(on.plan.tile.m, on.plan.tile.n, 16 * on.plan.tile.k)
    whole, split = (check_shapes(run.plan, [one_tile], [Fill.INTEGERS]).counters[0] for run in (off, on))
    assert len(whole) == len(split) == 1
    assert split[0].blocks == 4 * whole[0].blocks


def sizes_the_grid(low, high):
    for run in (low, high):
        assert (
            kernel_named(run.plan.kernel).reshape(run.plan, LARGE).main_launch.blocks
            == run.plan.choices.blocks
        )


def pairs_blocks(off, on):
    assert on.count(r"tcgen05\.mma\.cta_group::2") > 0 == off.count("cta_group::2")
    assert wider_instruction(on) == 2 * wider_instruction(off)
    assert on.launch.shared_bytes < off.launch.shared_bytes


def overlaps(off, on):
    """Tensor memory is given back before the tile is stored, and there is a second set of accumulators."""
    for run, early in ((off, False), (on, True)):
        after_load = run.ptx[run.ptx.index("tcgen05.wait::ld") :]
        assert (after_load.index("tcgen05.fence::before") < after_load.index("stmatrix")) == early
    assert on.count(r"mbarrier\.init") == off.count(r"mbarrier\.init") + 2


EFFECTS = {
    **{f"tiling.{level}.{d}": covers_more(d) for level in ("tile_size", "partition_size") for d in "mn"},
    **{f"tiling.{level}.k": steps_further for level in ("tile_size", "partition_size")},
    **{f"tiling.stage_size.{d}": adds_workers for d in "mn"},
    **{f"tiling.global_partition_size.{d}": repeats_stages for d in ("m", "n", "batches")},
    "load_width": loads_wider,
    "decisions.unroll_loop.factor": unrolls,
    "decisions.predicate_branch": predicates,
    "decisions.prefetch_memory.distance": runs_ahead,
    "decisions.increase_occupancy.target_blocks": bounds_registers,
    "decisions.switch_to_shared_memory": stages_in_shared,
    "decisions.enable_split_k.k_slices": splits_k,
    "schedule.order": reorders,
    "schedule.band_width": reorders,
    "schedule.persistent": persists,
    "schedule.warp_specialized": specialises,
    "schedule.cluster_m": clusters,
    "schedule.cluster_n": clusters,
    "schedule.tma_store": stores_in_bulk,
    "schedule.dependent_launch": launches_early,
    "schedule.evict_first": evicts_first,
    "schedule.pingpong": staggers,
    "schedule.stream_k": streams_k,
    "schedule.two_sm": pairs_blocks,
    "schedule.overlap_epilogue": overlaps,
    "schedule.blocks": sizes_the_grid,
    "schedule.fuse_reduction": fuses_reduction,
    "schedule.fuse_quantiser": fuses_quantiser,
}


@functools.cache
def space_of(kernel):
    return kernel.kernel.space(example_problem(kernel), home(kernel))


def marks(kernel, key):
    """Each setting is a quick test on one of the kernels that have it. They take turns."""
    having = [each for each in CUDA_KERNELS if len(space_of(each).get(key, ())) > 1]
    return [pytest.mark.slow] * (kernel != having[list(KEYS).index(key) % len(having)])


OFFERED = [
    pytest.param(kernel, key, marks=marks(kernel, key))
    for kernel in CUDA_KERNELS
    for key, values in space_of(kernel).items()
    if len(values) > 1
]
run_of = functools.lru_cache(maxsize=4)(Run)


@pytest.mark.parametrize(("kernel", "key"), OFFERED, ids=str)
def test_setting_acts_and_the_result_stays_right(kernel, key):
    low, high = plans_apart_in(kernel, example_problem(kernel), key)
    EFFECTS[key](run_of(low), run_of(high))


@pytest.mark.parametrize("size", ["m", pytest.param("n", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kernel", COSTLY_KERNELS, ids=str)
def test_larger_tiles_grow_the_stage_and_never_shrink_it(kernel, size):
    problem, key = example_problem(kernel), f"decisions.use_larger_tiles.tile_{size}"
    present = getattr(kernel.plan(problem, home(kernel)).tile, size)
    larger = Run(kernel.plan(problem, home(kernel), Settings({key: 2 * present})))
    assert getattr(larger.plan.tile, size) == 2 * present
    assert (
        larger.large.main_launch.blocks < run_of(kernel.plan(problem, home(kernel))).large.main_launch.blocks
    )
    pinned = {k: v for k, v in larger.plan.choices.flat().items() if k.startswith("tiling.")}
    with pytest.raises(Rejected, match="would shrink"):
        kernel.plan(problem, home(kernel), Settings({**pinned, key: present}))


@pytest.mark.parametrize("kernel", CUDA_KERNELS, ids=str)
def test_a_setting_that_is_not_offered_is_rejected_not_ignored(kernel):
    problem = example_problem(kernel)
    chosen = kernel.plan(problem, home(kernel)).choices.flat()
    others = [key for key in KEYS if key not in space_of(kernel) and "use_larger_tiles" not in key]
    assert others
    for key in others:
        value = chosen[key]
        is_flag = re.search(
            "predicate|shared|persistent|special|tma_|pong|stream|launch|fuse|evict|two_|overlap", key
        )
        changed = not value if is_flag else "char4" if key == "load_width" else (value or 1) * 3
        with pytest.raises(ValueError, match=r"\w"):
            kernel.plan(problem, home(kernel), Settings({key: changed}))


@pytest.mark.parametrize("kernel", CUDA_KERNELS, ids=str)
def test_the_recorded_choices_give_the_same_plan_again(kernel):
    plan = kernel.plan(example_problem(kernel), home(kernel))
    again = kernel.plan(plan.problem, home(kernel), Settings(plan.choices.flat()))
    assert again == plan and hash(again) == hash(plan)
