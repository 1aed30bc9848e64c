"""Floating-point instructions against exact fractions, rounded by a reference that shares no code."""

import math
import operator
from dataclasses import dataclass
from fractions import Fraction
from itertools import product

import numpy as np
import pytest

from tilesweep.emulator.alu import lookup, lookup_setp_pair

MODES = ["rn", "rz", "rm", "rp"]
TO_INTEGER = {
    "rn": round,
    "rz": math.trunc,
    "rm": math.floor,
    "rp": math.ceil,
    "rna": lambda x: math.trunc(x + Fraction(1 if x > 0 else -1, 2)),
}


@dataclass
class Float:
    """A format. Values are Python floats, or fractions before they are rounded."""

    exponent_bits: int
    fraction_bits: int
    has_infinity: bool = True

    def __post_init__(self):
        self.width = 1 + self.exponent_bits + self.fraction_bits
        self.sign = 1 << self.width - 1
        self.nan = self.sign - 1
        self.normal = 1 << self.fraction_bits
        self.beyond_finite = self.sign - self.normal if self.has_infinity else self.nan
        self.tiny_exponent = 2 - 2 ** (self.exponent_bits - 1) - self.fraction_bits

    def decode(self, bits):
        magnitude = bits % self.sign
        exponent, fraction = divmod(magnitude, self.normal)
        if magnitude >= self.beyond_finite:
            number = math.nan if fraction else math.inf
        else:
            number = math.ldexp(
                fraction + self.normal * (exponent > 0), self.tiny_exponent + max(exponent - 1, 0)
            )
        return -number if bits & self.sign else number

    def encode(self, number, mode="rn", *, finite=False):
        if number != number:
            return self.nan
        negative = number < 0 or (number == 0 and math.copysign(1, number) < 0)
        magnitude = self.beyond_finite
        if abs(number) != math.inf:
            units = Fraction(number) / Fraction(2) ** self.tiny_exponent
            shift = max(int(abs(units)).bit_length() - self.fraction_bits - 1, 0)
            magnitude = abs(TO_INTEGER[mode](units / 2**shift)) + shift * self.normal
            finite = finite or mode in ("rz", "rp" if negative else "rm")
        return min(magnitude, self.beyond_finite - finite) | self.sign * negative

    def flush(self, bits):
        return bits & self.sign if bits % self.sign < self.normal else bits

    def saturate(self, bits):
        return self.encode(min(self.decode(bits), 1) if self.decode(bits) > 0 else 0)

    def relu(self, bits):
        return self.nan if math.isnan(self.decode(bits)) else 0 if bits & self.sign else bits

    def draw(self, rng):
        one = self.encode(1)
        edges = [
            0,
            1,
            self.normal - 1,
            self.normal,
            one,
            self.beyond_finite - 1,
            self.beyond_finite,
            self.nan,
        ]
        moderate = one + rng.randint(-12, 12) * self.normal + rng.getrandbits(self.fraction_bits)
        # Few significant bits make ties, and exact results, likely.
        short = moderate & -(1 << rng.randrange(self.fraction_bits))
        magnitude = rng.choice([rng.choice(edges), rng.getrandbits(self.width), moderate, short, short])
        return magnitude % self.sign | self.sign * rng.getrandbits(1)


FLOATS = {
    "f16": Float(5, 10),
    "bf16": Float(8, 7),
    "f32": Float(8, 23),
    "f64": Float(11, 52),
    "e4m3": Float(4, 3, has_infinity=False),
    "e5m2": Float(5, 2),
}
F32 = FLOATS["f32"]
SCALARS = ["f16", "bf16", "f32", "f64"]


def halves(bits, form):
    return bits % (1 << form.width), bits >> form.width


def draw_floats(rng, types):
    def draw(t):
        form = FLOATS.get(t.removesuffix("x2"))
        if form is None:
            return rng.getrandbits(1)
        return form.draw(rng) | (form.draw(rng) << form.width if t.endswith("x2") else 0)

    operands = [draw(t) for t in types]
    if len(types) == 3 and types[2] in FLOATS and rng.random() < 0.3:
        form = FLOATS[types[2]]  # an addend that cancels the product exposes an unfused fma
        operands[2] = form.encode(-form.decode(operands[0]) * form.decode(operands[1]))
    return operands


def equal_but_for_nan_payloads(form):
    def same(got, expected):
        pairs = zip(halves(got, form), halves(expected, form), strict=True)
        return all(x == y or (math.isnan(form.decode(x)) and math.isnan(form.decode(y))) for x, y in pairs)

    return same


@pytest.fixture
def check(agrees):
    """Checks `name.t` given the function of one element, which serves for both halves of a pair."""

    def check(name, t, arity, element, *, exact_nan=False):
        form = FLOATS[t.removesuffix("x2")]

        def on_pairs(*operands):
            low, high = (element(*each) for each in zip(*(halves(x, form) for x in operands), strict=True))
            return low | high << form.width

        same = None if exact_nan else equal_but_for_nan_payloads(form)
        agrees(f"{name}.{t}", arity, on_pairs if t.endswith("x2") else element, draw=draw_floats, same=same)

    return check


def add(a, b, mode):
    if math.inf in (abs(a), abs(b)) or a != a or b != b:
        return sum(x for x in (a, b) if isinstance(x, float))
    if total := Fraction(a) + Fraction(b):
        return total
    signs = {-1 if x < 0 else 1 if x > 0 else math.copysign(1, x) for x in (a, b)}
    return -0.0 if signs == {-1} or (mode == "rm" and -1 in signs) else 0.0


def exactly(function, *operands):
    """Zeros, infinities and NaNs involve no rounding, so the host's IEEE arithmetic decides them."""
    if all(math.isfinite(x) and x for x in operands):
        return function(*map(Fraction, operands))
    with np.errstate(all="ignore"):
        return float(function(*map(np.float64, operands)))


def square_root(a):
    if not 0 < a < math.inf:
        return math.nan if a < 0 else a
    scaled = int(Fraction(a) * 4**700)
    root = math.isqrt(scaled)
    return Fraction(2 * root + (root * root < scaled), 2**701)


EXACT = {
    "add": (2, lambda mode, a, b: add(a, b, mode)),
    "sub": (2, lambda mode, a, b: add(a, -b, mode)),
    "mul": (2, lambda mode, a, b: exactly(operator.mul, a, b)),
    "fma": (3, lambda mode, a, b, c: add(exactly(operator.mul, a, b), c, mode)),
    "div": (2, lambda mode, a, b: exactly(operator.truediv, a, b)),
    "rcp": (1, lambda mode, a: exactly(operator.truediv, 1, a)),
    "sqrt": (1, lambda mode, a: square_root(a)),
}


def correctly_rounded(name, form, mode):
    return lambda *bits: form.encode(EXACT[name][1](mode, *map(form.decode, bits)), mode)


@pytest.mark.parametrize(("name", "mode", "t"), list(product(EXACT, MODES, ["f32", "f64"])))
def test_rounding(check, name, mode, t):
    check(f"{name}.{mode}", t, EXACT[name][0], correctly_rounded(name, FLOATS[t], mode))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "fma"])
@pytest.mark.parametrize("t", ["f16", "bf16", "f16x2", "bf16x2", "f32", "f32x2"])
def test_halves_pairs_and_modifiers(check, name, t):
    form, arity = FLOATS[t.removesuffix("x2")], EXACT[name][0]
    plain = correctly_rounded(name, form, "rn")
    check("fma.rn" if name == "fma" else name, t, arity, plain)
    if t.startswith("f"):
        check(f"{name}.rn.ftz", t, arity, lambda *bits: form.flush(plain(*map(form.flush, bits))))
        check(f"{name}.rn.sat", t, arity, lambda *bits: form.saturate(plain(*bits)))
    if name == "fma" and form.width == 16:
        check("fma.rn.relu", t, 3, lambda *bits: form.relu(plain(*bits)), exact_nan=True)


@pytest.mark.parametrize(
    ("a", "b", "c"),
    [
        # In a double each sum lands halfway between two floats, though the exact one lies just below.
        (1 + 2**-20, 2**-24 - 2**-44, 1 + 2**-23),
        (2**-75 + 2**-95, 2**-75 - 2**-95, 2**-127 + 2**-149),
    ],
)
def test_fma_does_not_round_twice(a, b, c):
    assert np.float32(a * b + c) != c
    result = lookup("fma.rn.f32", 3).apply(*(np.float32([x]).view(np.uint32) for x in (a, b, c)))
    assert result.view(np.float32) == c


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("ex2.approx.ftz.f32", [0.5], math.sqrt(2)),
        ("ex2.approx.f32", [-130], 2**-130),
        ("ex2.approx.ftz.f32", [-130], 0),
        ("ex2.approx.f16", [-math.inf], 0),
        ("ex2.approx.ftz.bf16", [-130], 0),
        ("lg2.approx.f32", [10], math.log2(10)),
        ("lg2.approx.ftz.f32", [2**-140], -math.inf),
        ("sin.approx.f32", [1], math.sin(1)),
        ("cos.approx.f32", [1], math.cos(1)),
        ("tanh.approx.bf16", [0.5], math.tanh(0.5)),
        ("sqrt.approx.f32", [3], math.sqrt(3)),
        ("rsqrt.approx.f32", [-0.0], -math.inf),
        ("rsqrt.approx.f64", [16], 0.25),
        ("rcp.approx.ftz.f32", [3], 1 / 3),
        ("rcp.approx.ftz.f64", [3 + 2**-30], (2**22 // 3) / 2**22),
        ("rsqrt.approx.ftz.f64", [-(2**-1030)], -math.inf),
        ("div.approx.f32", [1, 3], 1 / 3),
        ("div.approx.f32", [2**127, -(2**127)], -0.0),
        ("div.full.f32", [2**127, -(2**127)], -1),
    ],
)
def test_approximations(opcode, operands, expected):
    form = FLOATS[opcode.rpartition(".")[2]]
    registers = [np.array([form.encode(x)], f"u{form.width // 8}") for x in operands]
    with np.errstate(all="ignore"):
        result = lookup(opcode, len(operands)).apply(*registers)
    assert (result.dtype, result.tolist()) == (registers[0].dtype, [form.encode(expected)])


@pytest.mark.parametrize("t", [*SCALARS, "f16x2", "bf16x2"])
@pytest.mark.parametrize("pick", [min, max])
def test_signs_and_extremes(check, t, pick):
    form = FLOATS[t.removesuffix("x2")]

    def of_numbers(*bits):
        numbers = [x for x in bits if not math.isnan(form.decode(x))]
        return pick(numbers, key=lambda x: (form.decode(x), -x), default=form.nan)

    def spreading_nan(*bits):
        return form.nan if any(math.isnan(form.decode(x)) for x in bits) else of_numbers(*bits)

    def of_magnitudes(a, b):
        return of_numbers(a % form.sign, b % form.sign) | (a ^ b) & form.sign

    check("neg", t, 1, lambda a: form.encode(-form.decode(a)))
    check("abs", t, 1, lambda a: form.encode(abs(form.decode(a))))
    check(pick.__name__, t, 2, of_numbers, exact_nan=True)
    if t != "f64":
        check(f"{pick.__name__}.NaN", t, 2, spreading_nan, exact_nan=True)
        check(f"{pick.__name__}.xorsign.abs", t, 2, of_magnitudes)
    if t == "f32":
        check(f"{pick.__name__}.ftz", t, 3, lambda *bits: of_numbers(*map(form.flush, bits)))


@pytest.mark.parametrize("t", SCALARS)
@pytest.mark.parametrize("name", "eq ne lt le gt ge equ neu ltu leu gtu geu num nan".split())  # noqa: SIM905
def test_comparisons(agrees, check, t, name):
    form = FLOATS[t]

    def holds(a, b):
        a, b = form.decode(a), form.decode(b)
        if math.isnan(a) or math.isnan(b):
            return name == "nan" or name.endswith("u")
        return name == "num" or (name != "nan" and getattr(operator, name[:2])(a, b))

    def both(a, b):
        return tuple(map(holds, halves(a, form), halves(b, form)))

    agrees(f"setp.{name}.{t}", 2, holds, draw=draw_floats)
    if t in ("f16", "f32"):
        agrees(f"setp.{name}.ftz.{t}", 2, lambda a, b: holds(form.flush(a), form.flush(b)), draw=draw_floats)
    if form.width == 16:
        agrees(f"setp.{name}.{t}x2", 2, both, draw=draw_floats, find=lookup_setp_pair)
        check(f"set.{name}.{t}x2", f"{t}x2", 2, lambda a, b: form.encode(int(holds(a, b))))
        check(f"set.{name}.u32", f"{t}x2", 2, lambda a, b: 0xFFFF * holds(a, b), exact_nan=True)


@pytest.mark.parametrize("t", ["f32", "f64"])
def test_classification_and_selection(agrees, check, t):
    form = FLOATS[t]
    classes = {
        "finite": lambda a: math.isfinite(form.decode(a)),
        "infinite": lambda a: math.isinf(form.decode(a)),
        "number": lambda a: not math.isnan(form.decode(a)),
        "notanumber": lambda a: math.isnan(form.decode(a)),
        "normal": lambda a: math.isfinite(form.decode(a)) and form.flush(a) == a,
        "subnormal": lambda a: form.flush(a) != a,
    }
    for name, reference in classes.items():
        agrees(f"testp.{name}.{t}", 1, reference, draw=draw_floats)
    check("copysign", t, 2, lambda a, b: form.encode(math.copysign(form.decode(b), form.decode(a))))
    agrees(
        f"slct.ftz.{t}.f32", 3, lambda a, b, c: a if F32.decode(F32.flush(c)) >= 0 else b, draw=draw_floats
    )


@pytest.fixture
def converts(agrees):
    def converts(modifiers, to, source, reference, arity=1):
        same = equal_but_for_nan_payloads(FLOATS[to.removesuffix("x2").replace("tf", "f")])
        agrees(f"cvt{modifiers}.{to}.{source}", arity, reference, draw=draw_floats, same=same)

    return converts


@pytest.mark.parametrize(("to", "source", "mode"), list(product(SCALARS, SCALARS, MODES)))
def test_float_to_float(converts, to, source, mode):
    out, form = FLOATS[to], FLOATS[source]

    def reference(a):
        number = form.decode(a)
        if to == source and math.isfinite(number):
            number = math.copysign(TO_INTEGER[mode](number), number)
        return out.encode(number, mode)

    rounding = f".{mode}i" if to == source else "" if out.width > form.width else f".{mode}"
    converts(rounding, to, source, reference)
    if to != "bf16":
        converts(f"{rounding}.sat", to, source, lambda a: out.saturate(reference(a)))
    if "f32" in (to, source):
        before, after = (F32.flush if t == "f32" else int for t in (source, to))
        converts(f"{rounding}.ftz", to, source, lambda a: after(reference(before(a))))


@pytest.mark.parametrize(("t", "mode"), list(product(SCALARS, MODES)))
@pytest.mark.parametrize("integer", ["u8", "s16", "u32", "s32", "u64", "s64"])
def test_between_floats_and_integers(agrees, t, mode, integer):
    form, size = FLOATS[t], 1 << int(integer[1:])
    low = -size // 2 if integer[0] == "s" else 0

    def to_integer(a):
        if math.isnan(number := form.decode(a)):
            return size // 2 if t == "f64" or size == 2**64 else 0
        return TO_INTEGER[mode](max(low, min(number, low + size - 1)))

    def near_the_limits(rng, types):
        return [
            rng.choice([form.draw(rng), form.encode(rng.choice([low - 1, low + size])) + rng.randint(-2, 0)])
        ]

    agrees(f"cvt.{mode}i.{integer}.{t}", 1, to_integer, draw=near_the_limits)
    agrees(f"cvt.{mode}.{t}.{integer}", 1, lambda a: form.encode((a - low) % size + low, mode))


@pytest.mark.parametrize("relu", ["", ".relu"])
@pytest.mark.parametrize(
    ("to", "mode", "finite"),
    [
        *product(["f16", "bf16"], ["rn", "rz"], ["", ".satfinite"]),
        *product(["tf32"], ["rna", "rn", "rz"], ["", ".satfinite"]),
        *product(["e4m3", "e5m2"], ["rn"], [".satfinite"]),
    ],
)
def test_narrowing_with_options(converts, to, mode, finite, relu):
    out, modifiers = FLOATS.get(to, Float(8, 10)), f".{mode}{finite}{relu}"

    def narrow(a, source=F32):
        bits = out.encode(source.decode(a), mode, finite=bool(finite))
        return out.relu(bits) if relu else bits

    if to == "tf32":
        converts(modifiers, to, "f32", lambda a: narrow(a) << 13)
        return
    converts(modifiers, f"{to}x2", "f32", lambda a, b: narrow(a) << out.width | narrow(b), arity=2)
    if out.width == 16:
        converts(modifiers, to, "f32", narrow)
        return
    half = FLOATS["f16"]

    def widen(a):
        return half.encode(out.decode(out.relu(a) if relu else a))

    converts(modifiers, f"{to}x2", "f16x2", lambda a: narrow(a >> 16, half) << 8 | narrow(a & 0xFFFF, half))
    converts(f".rn{relu}", "f16x2", f"{to}x2", lambda a: widen(a >> 8) << 16 | widen(a & 0xFF))
