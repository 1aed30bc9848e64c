"""The bound that a declared op derives, held against kernels written in NumPy's f32."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from support.declared import MATRIX, declared, example_op
from tilesweep.errors import InputError
from tilesweep.ops.wide import SPIKED_ROWS, wide
from tilesweep.spec.case import Case, Fill
from tilesweep.spec.plan import Precision
from tilesweep.spec.tile_map import Region
from tilesweep.validation.compare import judge

F32 = np.float32
SOFTMAX = "def reference(x):\n e = np.exp(x - x.max(1, keepdims=True))\n return e / e.sum(1, keepdims=True)"
FILLS = [Fill.NORMAL, Fill.WIDE]


def in_turn(terms):
    return np.cumsum(terms, -1, dtype=F32)[..., -1:]


ORDERS = {
    "forwards": in_turn,
    "backwards": lambda terms: in_turn(terms[..., ::-1]),
    "largest first": lambda terms: in_turn(np.take_along_axis(terms, np.argsort(-np.abs(terms)), -1)),
    "shuffled": lambda terms: in_turn(np.random.default_rng(0).permuted(terms, axis=-1)),
    "pairwise": lambda terms: terms.sum(-1, keepdims=True, dtype=F32),
}


def ratio(op, kernel, fill=Fill.NORMAL, seed=0):
    """The worst error over its bound."""
    plan = SimpleNamespace(op=op, precision=Precision())
    inputs = op.make_inputs(plan, Case(plan, fill, seed=seed))
    with np.errstate(all="ignore"):
        made = kernel(**{name: each.astype(F32) for name, each in inputs.items()})
        made = made if isinstance(made, dict) else {op.outputs[0].name: made}
        arrays = {each.name: made[each.name].astype(each.buffer.dtype) for each in op.outputs}
    found = op.reference(plan, inputs, arrays, Region.whole(op.sizes))
    return max(judge(each.found, each.expected, each.region, each.name).error_ratio for each in found)


def off_by(ulps, values):
    return values * (1 + F32(2**-23) * ulps * np.random.default_rng(1).choice(F32([-1, 1]), values.shape))


def fast_exp(x):
    return off_by(2, np.exp2(x * F32(np.log2(np.e))))


def softmax(x, total=in_turn):
    weights = fast_exp(x - x.max(-1, keepdims=True))
    return weights * off_by(2, 1 / total(weights))


def layernorm(x, weight, bias, total=in_turn, one_pass=False, epsilon=1e-5):
    mean = total(x) / x.shape[1]
    variance = total(x * x) / x.shape[1] - mean * mean if one_pass else total((x - mean) ** 2) / x.shape[1]
    rstd = off_by(2, 1 / np.sqrt(variance + F32(epsilon)))
    return {"y": (x - mean) * rstd * weight + bias, "stats": np.hstack([mean, rstd])}


def attention(q, k, v, narrow, total=in_turn, scale=0.125):
    """It rounds the scaled queries and the weights, as flash attention does."""
    scores = total((q * F32(scale)).astype(narrow).astype(F32)[:, :, None] * k[:, None])[..., 0]
    scores = np.where(np.tri(q.shape[1], dtype=bool), scores, -np.inf)
    weights = fast_exp(scores - scores.max(-1, keepdims=True))
    return total(weights.astype(narrow).astype(F32)[:, :, None] * v.mT[:, None])[..., 0] / total(weights)


@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize("order", ORDERS)
def test_any_order_of_summation_passes(tmp_path, order, fill):
    total = ORDERS[order]
    for rows, cols in [(300, 7), (30, 1000), (3, 30000)]:
        sizes = {"rows": rows, "cols": cols}
        assert ratio(declared(tmp_path, SOFTMAX, sizes=sizes), lambda x: softmax(x, total), fill) < 1
        norm = example_op("layernorm", sizes=sizes)
        assert ratio(norm, lambda **given: layernorm(**given, total=total), fill) < 1
    for dtype in ("f32", "f16", "bf16"):
        op = example_op("attention", sizes={"heads": 1, "seq": 48, "dim": 64}, dtype=dtype)
        narrow = op.outputs[0].buffer.dtype
        assert (
            ratio(op, lambda narrow=narrow, **given: attention(**given, narrow=narrow, total=total), fill) < 1
        )


@pytest.mark.parametrize(("cols", "fill"), [(1, Fill.INTEGERS), (37, Fill.WIDE), (768, Fill.WIDE)])
def test_a_variance_taken_in_one_pass_is_no_false_alarm(cols, fill):
    op = example_op("layernorm", sizes={"rows": 30, "cols": cols})
    assert ratio(op, lambda **given: layernorm(**given, total=ORDERS["pairwise"], one_pass=True), fill) < 1


@pytest.mark.parametrize("fill", [*FILLS, Fill.INTEGERS])
def test_what_cancels_against_a_constant_is_no_false_alarm(tmp_path, fill):
    op = declared(
        tmp_path, "def reference(x): return x / 2 * (1 + np.tanh(x))", sizes={"rows": 90, "cols": 99}
    )
    assert ratio(op, lambda x: x / 2 * (1 + off_by(2, np.tanh(x))), fill) < 1


def test_the_bound_is_tight(tmp_path):
    op = declared(tmp_path, SOFTMAX, sizes={"rows": 8, "cols": 1000})
    assert ratio(op, lambda x: softmax(x) * F32(1 + 5e-5)) > 1
    assert ratio(op, lambda x: softmax(x, lambda terms: in_turn(terms[:, 1:]))) > 1
    assert ratio(op, lambda x: softmax(x.astype(np.float16).astype(F32))) > 1
    half = example_op("attention", sizes={"heads": 1, "seq": 48, "dim": 64})
    assert ratio(half, lambda **given: attention(**given, narrow="float16", scale=0.126)) > 1
    assert ratio(half, lambda **given: attention(**given, narrow="bfloat16")) > 1


@pytest.mark.parametrize(
    "top",
    [
        lambda x: 0,
        lambda x: np.maximum(x.max(1, keepdims=True), 0),
        lambda x: x[:, :-1].max(1, keepdims=True),
        lambda x: x[:, 1::2].max(1, keepdims=True),
    ],
)
@pytest.mark.parametrize("tolerance", [None, 1e-3])
def test_only_the_wide_fill_shows_a_maximum_that_is_missing_or_partial_or_starts_at_zero(
    tmp_path, top, tolerance
):
    def kernel(x):
        return np.exp(x - top(x)) / np.exp(x - top(x)).sum(1, keepdims=True)

    op = declared(tmp_path, SOFTMAX, tolerance=tolerance, sizes={"rows": SPIKED_ROWS, "cols": 40})
    assert ratio(op, kernel) < 1 < ratio(op, kernel, Fill.WIDE)


def test_spikes_meet_both_ends_of_a_row_and_every_warp_of_a_block():
    values = wide(np.zeros((SPIKED_ROWS, 1024), F32), (range(SPIKED_ROWS), range(1024)), 1024)
    _, cols = np.nonzero(values > np.median(values, 1, keepdims=True))
    assert {0, 1023} <= set(cols) and set(cols // 32) == set(range(32))


def test_a_residual_does_not_hide_a_missing_epsilon(tmp_path):
    def norm(x, r, epsilon):
        return (x + r) / np.sqrt(((x + r) ** 2).mean(1, keepdims=True) + epsilon)

    half = {**MATRIX, "dtype": "f16"}
    reference = "def reference(x, r): return (x + r) / np.sqrt(((x + r) ** 2).mean(1, keepdims=True) + 1e-5)"
    op = declared(tmp_path, reference, inputs={"x": half, "r": half}, outputs={"y": half})
    right, wrong = (ratio(op, partial(norm, epsilon=F32(each)), Fill.WIDE) for each in (1e-5, 0))
    assert right < 1 < wrong


def test_an_absolute_tolerance_grows_with_wide_range_values(tmp_path):
    op = declared(tmp_path, "def reference(x): return x - np.roll(x, 1, 1)", tolerance={"atol": 0.01})
    assert all(ratio(op, lambda x: x - np.roll(x, 1, 1) * F32(1.0005), fill) < 1 for fill in FILLS)


def test_a_stated_tolerance_is_the_bound(tmp_path):
    op = declared(tmp_path, "def reference(x): return x", tolerance={"atol": 0.01})
    assert ratio(op, lambda x: x + F32(0.005)) == pytest.approx(0.5, rel=1e-3)
    exact = declared(tmp_path, "def reference(x): return x", outputs={"y": {**MATRIX, "tolerance": 0}})
    assert ratio(exact, lambda x: x) == 0 and ratio(exact, lambda x: off_by(1, x)) > 1


def test_an_integer_may_differ_only_at_a_tie(tmp_path):
    sizes, outputs = {"rows": 200, "cols": 1000}, {"y": {**MATRIX, "dtype": "i32"}}
    op = declared(tmp_path, "def reference(x): return np.rint(x / 0.003)", sizes=sizes, outputs=outputs)
    assert 0 < ratio(op, lambda x: np.rint(x * F32(1 / 0.003))) <= 1 < ratio(op, lambda x: x / 0.003)


def test_a_huge_mask_value_does_not_loosen_the_other_elements(tmp_path):
    op = declared(tmp_path, "def reference(x): return np.where(x > -0.5, x, -1e30)")
    assert ratio(op, lambda x: np.where(x > -0.5, x * F32(1.001), F32(-1e30))) > 1


@pytest.mark.parametrize("body", ["np.random.default_rng().random(x.shape)", "np.sin(1e9 * x)"])
def test_a_reference_that_would_pass_anything_is_refused(tmp_path, body):
    with pytest.raises(InputError, match="no bound can be derived for y"):
        ratio(declared(tmp_path, f"def reference(x): return {body}"), lambda x: 0 * x)
