"""Integer, logic and bit instructions against their definitions in the PTX ISA, bit by bit."""

import operator
from itertools import product

import pytest

from tilesweep.emulator.alu import lookup, lookup_setp_pair

INTEGERS = ["u16", "s16", "u32", "s32", "u64", "s64"]
WORDS = INTEGERS[2:]
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
BOOLEANS = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def width(ptx_type):
    return int(ptx_type[1:])


def value(bits, ptx_type):
    bits %= 1 << width(ptx_type)
    return bits - (bits >> width(ptx_type) - 1 << width(ptx_type)) if ptx_type[0] == "s" else bits


def parts(bits, ptx_type):
    return [value(bits >> shift, ptx_type) for shift in range(0, 32, width(ptx_type))]


def packed(items, size):
    return sum(item % (1 << size) << size * index for index, item in enumerate(items))


def clamp(number, ptx_type):
    low = -(1 << width(ptx_type) - 1) if ptx_type[0] == "s" else 0
    return max(low, min(number, low + (1 << width(ptx_type)) - 1))


def bit(bits, index):
    return bits >> index & 1


def quotient(a, b):
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("t", INTEGERS)
def test_arithmetic(agrees, t):
    def check(name, arity, function):
        agrees(f"{name}.{t}", arity, lambda *bits: function(*(value(each, t) for each in bits)))

    for name, function in {"add": operator.add, "sub": operator.sub, "min": min, "max": max}.items():
        check(name, 2, function)
    check("mul.lo", 2, operator.mul)
    check("mul.hi", 2, lambda a, b: a * b >> width(t))
    check("mad.lo", 3, lambda a, b, c: a * b + c)
    check("mad.hi", 3, lambda a, b, c: (a * b >> width(t)) + c)
    check("div", 2, quotient)
    check("rem", 2, lambda a, b: a - quotient(a, b) * b if b else 0)
    check("sad", 3, lambda a, b, c: abs(a - b) + c)
    if width(t) < 64:
        check("mul.wide", 2, operator.mul)
        agrees(f"mad.wide.{t}", 3, lambda a, b, c: value(a, t) * value(b, t) + c)
    if t[0] == "s":
        check("abs", 1, abs)
        check("neg", 1, operator.neg)


def test_saturation_and_relu(agrees):
    def check(name, arity, function):
        agrees(f"{name}.s32", arity, lambda *bits: clamp(function(*(value(x, "s32") for x in bits)), "s32"))

    check("add.sat", 2, operator.add)
    check("sub.sat", 2, operator.sub)
    check("mad.hi.sat", 3, lambda a, b, c: (a * b >> 32) + c)
    check("mad24.hi.sat", 3, lambda a, b, c: (value(a, "s24") * value(b, "s24") >> 16) + c)
    check("min.relu", 2, lambda a, b: max(0, min(a, b)))


@pytest.mark.parametrize("t", WORDS)
def test_carries(agrees, t):
    def with_carry(total):
        return total, not 0 <= total < 1 << width(t)

    def half(a, b, shift):
        return (value(a, t) * value(b, t) >> shift) % (1 << width(t))

    agrees(f"add.cc.{t}", 2, lambda a, b: with_carry(a + b))
    agrees(f"addc.cc.{t}", 2, lambda a, b, carry: with_carry(a + b + carry))
    agrees(f"addc.{t}", 2, lambda a, b, carry: a + b + carry)
    agrees(f"sub.cc.{t}", 2, lambda a, b: with_carry(a - b))
    agrees(f"subc.cc.{t}", 2, lambda a, b, carry: with_carry(a - b - carry))
    agrees(f"subc.{t}", 2, lambda a, b, carry: a - b - carry)
    agrees(f"mad.lo.cc.{t}", 3, lambda a, b, c: with_carry(half(a, b, 0) + c))
    agrees(f"madc.hi.cc.{t}", 3, lambda a, b, c, carry: with_carry(half(a, b, width(t)) + c + carry))
    agrees(f"madc.lo.{t}", 3, lambda a, b, c, carry: half(a, b, 0) + c + carry)


@pytest.mark.parametrize(("x", "y"), list(product("us", "us")))
def test_products_of_parts(agrees, x, y):
    def dot(a, b):
        return sum(map(operator.mul, a, b))

    agrees(f"dp4a.{x}32.{y}32", 3, lambda a, b, c: dot(parts(a, f"{x}8"), parts(b, f"{y}8")) + c)
    agrees(f"dp2a.lo.{x}32.{y}32", 3, lambda a, b, c: dot(parts(a, f"{x}16"), parts(b, f"{y}8")[:2]) + c)
    agrees(f"dp2a.hi.{x}32.{y}32", 3, lambda a, b, c: dot(parts(a, f"{x}16"), parts(b, f"{y}8")[2:]) + c)
    agrees(f"mul24.hi.{x}32", 2, lambda a, b: value(a, f"{x}24") * value(b, f"{x}24") >> 16)
    agrees(f"mad24.lo.{x}32", 3, lambda a, b, c: value(a, f"{x}24") * value(b, f"{x}24") + c)


@pytest.mark.parametrize("sign", "us")
@pytest.mark.parametrize(("name", "function"), [("add", operator.add), ("min", min), ("max", max)])
def test_pairs_of_halves(agrees, sign, name, function):
    t = f"{sign}16"
    agrees(f"{name}.{t}x2", 2, lambda a, b: packed(map(function, parts(a, t), parts(b, t)), 16))


@pytest.mark.parametrize(("sign", "count"), list(product("us", (2, 4))))
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("vadd", operator.add),
        ("vsub", operator.sub),
        ("vavrg", lambda a, b: quotient(a + b, 2) + (a + b) % 2 * (1 if a + b > 0 else -1)),
        ("vabsdiff", lambda a, b: abs(a - b)),
        ("vmin", min),
        ("vmax", max),
    ],
)
def test_video(agrees, sign, count, name, function):
    t, opcode = f"{sign}{32 // count}", f"{name}{count}" + f".{sign}32" * 3

    def terms(a, b, function=function):
        return list(map(function, parts(a, t), parts(b, t)))

    agrees(opcode, 3, lambda a, b, c: packed(terms(a, b), width(t)))
    agrees(f"{opcode}.sat", 3, lambda a, b, c: packed([clamp(x, t) for x in terms(a, b)], width(t)))
    agrees(f"{opcode}.add", 3, lambda a, b, c: sum(terms(a, b)) + c)
    agrees(f"vset{count}.{sign}32.{sign}32.lt", 3, lambda a, b, c: packed(terms(a, b, operator.lt), width(t)))


@pytest.mark.parametrize("t", ["pred", "b16", "b32", "b64"])
def test_logic(agrees, t):
    for name, function in BOOLEANS.items():
        agrees(f"{name}.{t}", 2, function)
    agrees(f"not.{t}", 1, operator.invert)
    if t != "pred":
        agrees(f"cnot.{t}", 1, operator.not_)
        agrees(f"shl.{t}", 2, lambda a, count: a << min(count, 64))


def test_lop3(agrees):
    def reference(a, b, c, table):
        return packed([bit(table, 4 * bit(a, i) + 2 * bit(b, i) + bit(c, i)) for i in range(32)], 1)

    agrees("lop3.b32", 4, reference)


@pytest.mark.parametrize("t", [*INTEGERS, "b32"])
def test_right_shift(agrees, t):
    agrees(f"shr.{t}", 2, lambda a, count: value(a, t) >> count)


@pytest.mark.parametrize(("mode", "limit"), [("clamp", lambda n: min(n, 32)), ("wrap", lambda n: n % 32)])
def test_clamped_and_wrapped_counts(agrees, mode, limit):
    agrees(f"shf.l.{mode}.b32", 3, lambda a, b, n: (b << 32 | a) << limit(n) >> 32)
    agrees(f"shf.r.{mode}.b32", 3, lambda a, b, n: (b << 32 | a) >> limit(n))
    agrees(f"bmsk.{mode}.b32", 2, lambda a, b: sum(1 << i for i in range(limit(a), limit(a) + limit(b))))
    agrees(f"szext.{mode}.u32", 2, lambda a, n: a % 2 ** limit(n))
    agrees(f"szext.{mode}.s32", 2, lambda a, n: value(a, f"s{limit(n)}") if limit(n) else 0)


def test_prmt(agrees):
    def reference(a, b, c):
        source = parts(a, "s8") + parts(b, "s8")
        return packed([source[n % 8] >> (7 if n >= 8 else 0) for n in parts(c, "u4")[:4]], 8)

    agrees("prmt.b32", 3, reference)


@pytest.mark.parametrize(
    ("mode", "pick"),
    [
        ("f4e", lambda c, i: c + i),
        ("b4e", lambda c, i: (c - i) % 8),
        ("rc8", lambda c, i: c),
        ("ecl", max),
        ("ecr", min),
        ("rc16", lambda c, i: c % 2 * 2 + i % 2),
    ],
)
def test_prmt_modes(agrees, mode, pick):
    agrees(
        f"prmt.b32.{mode}",
        3,
        lambda a, b, c: packed([(b << 32 | a) >> 8 * pick(c % 4, i) for i in range(4)], 8),
    )


@pytest.mark.parametrize("t", WORDS)
def test_bit_fields(agrees, t):
    n = width(t)

    def extract(a, position, length):
        position, length = position % 256, length % 256
        sign = bit(a, min(position + length - 1, n - 1)) if t[0] == "s" and length else 0
        return packed(
            [bit(a, position + i) if i < length and position + i < n else sign for i in range(n)], 1
        )

    def insert(a, b, position, length):
        field = range(position % 256, position % 256 + length % 256)
        return packed([bit(a, i - field.start) if i in field else bit(b, i) for i in range(n)], 1)

    def top(a):
        return max(value(a, t), ~value(a, t)).bit_length() - 1

    agrees(f"bfe.{t}", 3, extract)
    agrees(f"bfi.b{n}", 4, insert)
    agrees(f"bfind.{t}", 1, top)
    agrees(f"bfind.shiftamt.{t}", 1, lambda a: n - 1 - top(a) if top(a) >= 0 else -1)
    agrees(f"popc.b{n}", 1, int.bit_count)
    agrees(f"clz.b{n}", 1, lambda a: n - a.bit_length())
    agrees(f"brev.b{n}", 1, lambda a: int(f"{a:0{n}b}"[::-1], 2))


def test_fns(agrees):
    def reference(mask, base, offset):
        offset = value(offset, "s32")
        path = range(base, 32) if offset > 0 else range(base, -1, -1) if offset < 0 else [base]
        found = [i for i in path if bit(mask, i)][max(abs(offset) - 1, 0) :]
        return found[0] if found else -1

    def draw(rng, types):
        return rng.getrandbits(32), rng.randrange(32), rng.randint(-6, 6) % 2**32

    agrees("fns.b32", 3, reference, draw=draw)


@pytest.mark.parametrize("t", INTEGERS)
@pytest.mark.parametrize(("name", "test"), COMPARISONS.items())
def test_comparisons(agrees, t, name, test):
    def holds(a, b):
        return test(value(a, t), value(b, t))

    agrees(f"setp.{name}.{t}", 2, holds)
    agrees(f"set.{name}.u32.{t}", 2, lambda a, b: -holds(a, b))
    agrees(f"set.{name}.and.f32.{t}", 3, lambda a, b, c: (holds(a, b) & c) * 0x3F800000)
    if t[0] == "u" and (alias := {"lt": "lo", "le": "ls", "gt": "hi", "ge": "hs"}.get(name)):
        agrees(f"setp.{alias}.{t}", 2, holds)


@pytest.mark.parametrize(("name", "join"), BOOLEANS.items())
def test_comparisons_with_a_predicate(agrees, name, join):
    opcode = f"setp.lt.{name}.u32"
    agrees(opcode, 3, lambda a, b, c: join(a < b, c))
    agrees(opcode, 3, lambda a, b, c: (join(a < b, c), join(a >= b, c)), find=lookup_setp_pair)


@pytest.mark.parametrize("t", ["b16", "f32", "s64"])
def test_selection(agrees, t):
    agrees(f"selp.{t}", 3, lambda a, b, c: a if c else b)
    agrees(f"slct.{t}.s32", 3, lambda a, b, c: b if bit(c, 31) else a)


@pytest.mark.parametrize(("to", "source"), list(product(["u8", "s8", *INTEGERS], repeat=2)))
def test_conversions(agrees, to, source):
    agrees(f"cvt.{to}.{source}", 1, lambda a: value(a, source))
    agrees(f"cvt.sat.{to}.{source}", 1, lambda a: clamp(value(a, source), to))


@pytest.mark.parametrize("t", [sign + size for sign in "us" for size in ("2", "4", "8", "16")])
def test_cvt_pack(agrees, t):
    def reference(a, b, c=0):
        return packed([clamp(value(x, "s32"), t) for x in (b, a)], width(t)) | c << 2 * width(t)

    agrees(*((f"cvt.pack.sat.{t}.s32", 2) if width(t) == 16 else (f"cvt.pack.sat.{t}.s32.b32", 3)), reference)


@pytest.mark.parametrize(
    ("opcode", "source_count"),
    [
        ("frobnicate.u32", 2),
        ("", 0),
        ("add", 2),
        ("add.s32", 3),
        ("add.s32.s32", 2),
        ("add.sat.u32", 2),
        ("add.sat.sat.s32", 2),
        ("add.rn.rz.f32", 2),
        ("add.ftz.f64", 2),
        ("add.rz.f16", 2),
        ("mul.s32", 2),
        ("mul.wide.s64", 2),
        ("fma.f32", 3),
        ("fma.rn.oob.f16", 3),
        ("div.f32", 2),
        ("sqrt.approx.f64", 1),
        ("min.xorsign.f32", 2),
        ("setp.lo.s32", 2),
        ("setp.eq.f16x2", 2),
        ("cvt.f16.f32", 1),
        ("cvt.s32.f32", 1),
        ("cvt.rn.e4m3x2.f32", 2),
        ("cvt.rs.f16x2.f32", 3),
    ],
)
def test_a_form_that_is_not_understood_in_full_is_refused(opcode, source_count):
    assert lookup(opcode, source_count) is None
