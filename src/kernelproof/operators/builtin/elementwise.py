"""The shapes that element-wise operators share."""

from typing import Any

from ..parameters import Axis
from ..samples import SampleSizes

AXES = ("rows", "d1", "d2", "d3", "columns")


def make_sizes(rows: int, columns: int) -> dict[str, int]:
    return {"rows": rows, "columns": columns}


SHAPES: dict[str, Any] = {
    "axes": {axis: Axis(0) for axis in AXES},
    "ranks": [("rows", "columns"), (), ("columns",), ("rows", "d1", "columns"), ("rows", "d1", "d2", "columns"), AXES],
    "batch_axis": "rows",
    "sizes": SampleSizes(
        small=make_sizes(6, 37),
        medium=[make_sizes(16, 256), make_sizes(3, 1500)],
        edge=[
            *({"columns": columns} for columns in (1, 2, 1023, 1025, 2048, 4097, 8193, 65537)),
            *(make_sizes(*shape) for shape in ((129, 130), (2, 32769), (2, 70001), (70001, 2), (4099, 5))),
        ],
        rounding=make_sizes(128, 128),
        benchmark=[make_sizes(8192, 14336)],
        memory=make_sizes(2560, 4096),
    ),
}
