"""Flat dicts as rows of numbers, for a model that splits on thresholds."""

import math
from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

Candidate = Mapping[str, Any]


def frozen(value: Any) -> Hashable:
    """Equal for equal values, even if they are lists or NaN."""
    if isinstance(value, int | str):
        return value
    if isinstance(value, Mapping):
        return frozenset((key, frozen(each)) for key, each in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(frozen, value))
    return value if isinstance(value, Hashable) and value == value else repr(value)


def encode(candidates: Sequence[Candidate]) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """(candidates, keys) codes, which are equal where values are, and (candidates, features) features."""
    keys = sorted({key for candidate in candidates for key in candidate}, key=str)
    codes = np.zeros((len(candidates), len(keys)), np.int32)
    columns = [np.zeros((len(candidates), 0))]
    for index, key in enumerate(keys):
        seen: dict[Hashable, int] = {}
        codes[:, index] = [seen.setdefault(frozen(each.get(key)), len(seen)) for each in candidates]
        columns.append(_features(list(seen))[codes[:, index]])
    features = np.hstack(columns)
    features = features[:, np.ptp(features, axis=0) > 0]
    return codes, np.ascontiguousarray(features, np.float32)


def _features(values: list[Any]) -> NDArray[np.float64]:
    """A row for each value of one key.

    A number gives its rank, and whether it is a power of two, as hardware favours those. Anything else is a
    category with a flag of its own.
    """
    numbers = sorted(value for value in values if isinstance(value, Real))
    ranks: dict[Any, int] = {value: rank for rank, value in enumerate(numbers)}
    columns: list[list[float]] = [[ranks.get(value, -1) for value in values]]
    if len(numbers) > 2:
        columns.append([value in ranks and (value == 0 or math.frexp(value)[0] == 0.5) for value in values])
    others = [value for value in values if value not in ranks]
    columns += [[value is other for value in values] for other in others[: 1 if len(values) == 2 else None]]
    return np.array(columns, np.float64).T
