import json
from pathlib import Path

import pytest

from tilesweep import GlobalPartitionSize, Ident, InputError, PartitionSize, StageSize, TileSize, TilingScheme

EXAMPLES = json.loads((Path(__file__).parents[1] / "data" / "tiling_examples.json").read_text())
LEVELS = ("tile_size", "partition_size", "stage_size", "global_partition_size")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example["name"])
def test_all_62_counts(example):
    scheme = TilingScheme.from_json({level: example[level] for level in LEVELS})
    assert {name for name in dir(scheme) if "_in_" in name} == set(example["methods"])
    assert len(example["methods"]) == 62
    for name, expected in example["methods"].items():
        method = getattr(scheme, name)
        by_operand = isinstance(expected, dict)
        assert ({key: method(Ident[key.upper()]) for key in expected} if by_operand else method()) == expected


def test_the_builder_names_the_first_missing_level():
    builder = TilingScheme.builder()
    for level, size in zip(LEVELS, (TileSize(16, 8, 16), (2, 2, 1), StageSize(2, 2, 1)), strict=False):
        with pytest.raises(InputError, match=f"no {level}"):
            builder.build()
        builder = getattr(builder, f"with_{level}")(size)
    assert builder.build().global_partition_size == GlobalPartitionSize(1, 1, 1)
    assert builder.build().partition_size == PartitionSize(2, 2, 1)


@pytest.mark.parametrize("sizes", [(0, 1, 1), (1, -2, 1), (1, 1.5, 1), (True, 1, 1)])
@pytest.mark.parametrize("level", [TileSize, PartitionSize, StageSize, GlobalPartitionSize])
def test_sizes_are_whole_and_at_least_one(level, sizes):
    with pytest.raises(InputError, match="at least 1"):
        level(*sizes)


def test_a_stage_is_one_partition_deep():
    with pytest.raises(InputError, match="k must be 1"):
        StageSize(2, 2, 2)


def test_a_scheme_is_a_frozen_value():
    scheme = TilingScheme(TileSize(16, 8, 16), PartitionSize(4, 8, 2), StageSize(2, 2))
    again = TilingScheme.from_json(json.loads(json.dumps(scheme.to_json())))
    assert again == scheme and hash(again) == hash(scheme)
    assert str(scheme) == "tile 16x8x16, partition 4x8x2, stage 2x2x1, global 1x1x1"
    with pytest.raises(AttributeError):
        scheme.tile_size = TileSize(1, 1, 1)
