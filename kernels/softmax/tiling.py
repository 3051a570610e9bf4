"""Chooses the tile shape of a launch. Each shape is a compiled variant, so there are few of them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ..launch.kernel import VECTOR_BYTES, VECTOR_LENGTH, ceil_div, is_nvidia_target
from .parameters import Config, Matrix, Partitioning


class Tile(NamedTuple):
    row_count: int
    column_count: int
    warp_count: int


# Every thread computes its row's terms, so a row gets the fewest threads that saturate the memory bandwidth.
NARROW_TILE, MEDIUM_TILE, WIDE_TILE = Tile(64, 32, 4), Tile(16, 128, 4), Tile(1, 2048, 2)
MAX_NARROW_COLUMNS, MAX_MEDIUM_COLUMNS = 192, 2048
# These tiles use scalar accesses, and adjacent threads hold adjacent rows.
SCALAR_TILE, NARROW_SCALAR_TILE = Tile(256, 8, 8), Tile(512, 4, 8)
# A row that is read twice gets a large program, so that few programs run at once and their rows stay in cache.
# Each tile maps to its maximum row size in KiB.
CACHED_TILES = {
    WIDE_TILE: 12,
    Tile(1, 4096, 4): 24,
    Tile(1, 8192, 8): 48,
    Tile(1, 16384, 16): 160,
    Tile(1, 32768, 32): 640,
}
MIN_CACHED_ROWS, MIN_CACHED_ELEMENTS = 128, 1 << 24
# Wider rows are pipelined: several programs share a row, and their writes trail their scans by PIPELINE_LAG_BYTES.
MIN_PIPELINE_ROW_BYTES, PIPELINE_TILE_BYTES, PIPELINE_LAG_BYTES = 256 << 10, 8 << 10, 6 << 20
MAX_PIPELINE_PARTITIONS = 128
MIN_SPECIALIZED_ELEMENTS = 1 << 20
# Rows are partitioned until there are this many programs, which saturate any current GPU. The number is a constant, so
# that the order of a sum does not depend on the device.
TARGET_PROGRAM_COUNT = 4096
MAX_PARTITIONS, MIN_TILES_PER_PARTITION = 256, 4
MAX_PARTITION_COLUMNS = 32768  # Longer programs leave the device half idle while the last ones finish.


class Tiling(NamedTuple):
    grid: tuple[int, int, int]
    partition_count: int
    partitioning: Partitioning
    is_cached: bool
    warp_count: int
    config: Config


class Pipeline(NamedTuple):
    tile_columns: int
    partition_count: int
    lag: int  # rows between a program's scan and its write


def can_vectorize(matrices: Sequence[Matrix]) -> bool:
    """Returns whether a vector access that is aligned in the first matrix is aligned in all that are present."""
    (_, first_outer_stride, first_inner_stride, _), vector_length = matrices[0], VECTOR_LENGTH.value
    for tensor, outer_stride, inner_stride, class_stride in matrices:
        if tensor is not None and (
            class_stride != 1
            or tensor.data_ptr() % VECTOR_BYTES.value
            or ((inner_stride - first_inner_stride) | (outer_stride - first_outer_stride)) % vector_length
        ):
            return False
    return True


def _choose_cached_tile(
    row_count: int, column_count: int, item_bytes: int, features: tuple[bool, bool, bool]
) -> Tile | None:
    has_dense_targets, _, has_softcap = features
    if row_count < MIN_CACHED_ROWS or row_count * column_count < MIN_CACHED_ELEMENTS:
        return None
    # A soft cap's arithmetic takes longer than a second read, and warps wider than NVIDIA's exceed the thread limit.
    if has_softcap or not is_nvidia_target():
        return None
    tile = next((tile for tile, max_kib in CACHED_TILES.items() if column_count * item_bytes <= max_kib << 10), None)
    # With dense targets, a full-width tile would spill registers.
    return tile._replace(column_count=tile.column_count // 2) if tile and has_dense_targets else tile


def choose_pipeline(column_count: int, item_bytes: int) -> Pipeline | None:
    """Returns None if the pipelined kernel does not support this row size or this device."""
    row_bytes = column_count * item_bytes
    partition_count = ceil_div(row_bytes, PIPELINE_TILE_BYTES)
    if row_bytes <= MIN_PIPELINE_ROW_BYTES or partition_count > MAX_PIPELINE_PARTITIONS or not is_nvidia_target():
        return None
    return Pipeline(PIPELINE_TILE_BYTES // item_bytes, partition_count, ceil_div(PIPELINE_LAG_BYTES, row_bytes))


@lru_cache(1024)
def choose_tiling(
    shape: tuple[int, int, int],
    strides: tuple[int, int, int],
    item_bytes: int,
    is_vectorized: bool,
    features: tuple[bool, bool, bool],
    can_partition: bool = True,
    reads_twice: bool = False,
    verifies_prediction: bool = False,
) -> Tiling:
    """`features` says whether there are dense targets, whether those have class weights, and whether there is a cap.

    A launch that `verifies_prediction` usually exits at once, so it gets fewer programs.
    """
    (outer_size, inner_size, column_count), (outer_stride, inner_stride, _) = shape, strides
    row_count, vector_length = outer_size * inner_size, VECTOR_LENGTH.value
    if column_count <= MAX_NARROW_COLUMNS:
        tile = NARROW_TILE
    else:
        tile = MEDIUM_TILE if column_count <= MAX_MEDIUM_COLUMNS else WIDE_TILE
    is_large = row_count * column_count >= MIN_SPECIALIZED_ELEMENTS
    is_vectorized &= column_count > 2 * vector_length
    if not is_vectorized and (tile is NARROW_TILE or (inner_size >= 64 and inner_stride == 1)):
        tile = NARROW_SCALAR_TILE if is_large and column_count <= NARROW_SCALAR_TILE.column_count else SCALAR_TILE
    is_wide = is_vectorized and tile is WIDE_TILE
    if not is_wide and (any(features) or not is_large):
        features = (True, True, True)  # One variant tests all three features at run time.
    cached_tile = (
        _choose_cached_tile(row_count, column_count, item_bytes, features) if reads_twice and is_wide else None
    )
    tile_rows, tile_columns, warp_count = cached_tile or tile

    row_tile_count, tiles_per_row = outer_size * ceil_div(inner_size, tile_rows), ceil_div(column_count, tile_columns)
    min_partitions = 1 if verifies_prediction else ceil_div(column_count, MAX_PARTITION_COLUMNS)
    partition_count = max(TARGET_PROGRAM_COUNT // max(row_tile_count, 1), min_partitions)
    partition_count = min(partition_count, MAX_PARTITIONS) if can_partition and not cached_tile else 1
    tiles_per_partition = max(ceil_div(tiles_per_row, partition_count), MIN_TILES_PER_PARTITION)
    partition_count = ceil_div(tiles_per_row, tiles_per_partition)
    has_unaligned_ends = bool((column_count | inner_stride | outer_stride) % vector_length)
    lane_count = min(tile_columns // vector_length, 32 * warp_count) if is_vectorized else 1
    return Tiling(
        grid=(row_tile_count, partition_count, 1),
        partition_count=partition_count,
        partitioning=Partitioning(tiles_per_partition, has_unaligned_ends),
        is_cached=cached_tile is not None,
        warp_count=warp_count,
        config=Config(tile_rows, tile_columns, lane_count, is_vectorized, *features),
    )
