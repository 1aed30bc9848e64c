"""The oracles can fail: a misreading of the ISA, planted in the emulator, gives a wrong answer."""

import pytest

from support.oracles.catalogue import all_cases
from support.samples.case import emulate
from tilesweep.emulator import layouts

pytestmark = pytest.mark.oracle


def a_registers_swapped(a_rows):
    return lambda registers, m: a_rows([registers[index] for index in (0, 2, 1, 3)], m)


def ignored(_):
    return lambda value, *_: value


def offsets_swapped(descriptor_fields):
    def misread(descriptors):
        start, leading, stride, span = descriptor_fields(descriptors)
        return start, stride, leading, span

    return misread


def upper_rows_first(accumulator_elements):
    """All of row g before any of row g + 8. With 8 columns, as in mma, that is the true order."""

    def misread(product):
        elements = accumulator_elements(product)
        by_column_and_half = elements.reshape(product.shape[2] // 8, 2, 2, -1)
        return by_column_and_half.swapaxes(0, 1).reshape(elements.shape)

    return misread


def keyed_on_the_row(_):
    """A row is 128 bytes only in the widest swizzle, so this is wrong for the two narrower ones."""
    return lambda addresses, span: addresses ^ (addresses // span * 16 & span - 16)


MISREADINGS = [
    ("a_rows", a_registers_swapped, "triton_sm80_f16_nk_bk32"),
    ("a_rows", a_registers_swapped, "triton_sm90_chained"),
    ("transpose_8x8", ignored, "triton_sm80_f16_kn_bk32"),
    ("swizzle", ignored, "triton_sm90_f16_nk_bk64"),
    ("swizzle", ignored, "triton_sm90_tma_transpose_64"),
    ("descriptor_fields", offsets_swapped, "triton_sm90_f16_nk_bk64"),
    ("descriptor_fields", offsets_swapped, "triton_sm90_tma_bf16_kn"),
    ("accumulator_elements", upper_rows_first, "triton_sm90_f16_nk_bk64"),
    ("swizzle", keyed_on_the_row, "triton_sm90_f16_nk_bk16"),
    ("swizzle", keyed_on_the_row, "triton_sm90_f16_nk_bk32"),
    ("swizzle", keyed_on_the_row, "triton_sm90_tma_transpose_16"),
    ("swizzle", keyed_on_the_row, "triton_sm90_tma_transpose_32"),
]


@pytest.fixture
def misread(monkeypatch):
    return lambda rule, distort: monkeypatch.setattr(layouts, rule, distort(getattr(layouts, rule)))


@pytest.mark.parametrize(("rule", "distort", "oracle"), MISREADINGS)
def test_a_misreading_fails_an_oracle(misread, rule, distort, oracle):
    case = all_cases()[oracle]()
    misread(rule, distort)
    arguments = emulate(case)
    with pytest.raises(AssertionError, match=r"Mismatched elements|nan location mismatch"):
        case.check(*arguments)


def test_a_wrong_swizzle_cancels_between_tma_and_wgmma(misread):
    """This is why some oracles must swizzle in ordinary instructions."""
    case = all_cases()["triton_sm90_tma_f16_bk32"]()
    misread("swizzle", keyed_on_the_row)
    case.check(*emulate(case))
