"""Ordinary CUDA kernels give right answers, with no false alarm."""

import pytest

from support.samples.case import emulate
from support.samples.catalogue import BUILDERS


@pytest.mark.parametrize("name", BUILDERS)
def test_sample(name):
    case = BUILDERS[name](name)
    with pytest.raises(AssertionError):
        case.check(*case.arguments())
    case.check(*emulate(case))
