"""PTX that others' compilers and libraries generate gives right answers, with no false alarm."""

import pytest

from support.oracles.catalogue import ORACLES, all_cases
from support.samples.case import emulate

pytestmark = pytest.mark.oracle


@pytest.mark.parametrize("name", ORACLES)
def test_oracle(name):
    case = all_cases()[name]()
    with pytest.raises(AssertionError):
        case.check(*case.arguments())
    case.check(*emulate(case))
