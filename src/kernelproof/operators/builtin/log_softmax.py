from ...goldens.log_softmax import log_softmax
from ...schema.case import Case
from ...schema.clause import Clause
from ..parameters import Argument, Axis, Option, Output
from ..samples import SampleSizes, direct_case
from ..spec import Operator
from .classification import LOGITS

AXES = ("rows", "d1", "classes", "d2", "d3")


def _normalize_dim(case: Case) -> Case:
    """Points `dim` at the class axis. The sign of the option determines whether it is counted from the end."""
    axes = [axis for axis in AXES if axis in case.sizes]
    dim = case.options.get("dim", -1)
    dim = axes.index("classes") - (len(axes) if isinstance(dim, int) and dim < 0 else 0)
    return case.replace_fields(options={} if dim == -1 else {"dim": dim})


OPERATORS = [
    Operator(
        name="log_softmax",
        golden=log_softmax,
        axes={"rows": Axis(0), "d1": Axis(0), "classes": Axis(), "d2": Axis(0), "d3": Axis()},
        ranks=[
            ("rows", "classes"),
            ("classes",),
            ("classes", "d2"),
            ("rows", "classes", "d2"),
            ("rows", "d1", "classes"),
            AXES[:4],
            AXES,
        ],
        batch_axis="rows",
        class_axis="classes",
        arguments=[Argument("input", AXES, LOGITS)],
        outputs=[Output("output", AXES, may_be_saved=True)],
        options={"dim": Option(-1, (0,), always_passed=True)},
        normalize_options=_normalize_dim,
        sizes=SampleSizes(
            small={"rows": 6, "classes": 37},
            medium=[{"rows": 16, "classes": 256}, {"rows": 3, "classes": 4500}],
            edge=[
                *({"rows": 2, "classes": classes} for classes in (1, 2, 1025, 2049, 4096, 8193, 32769, 65537, 128256)),
                *(
                    {"rows": rows, "classes": classes}
                    for rows, classes in ((1, 262147), (129, 130), (4099, 5), (70001, 2))
                ),
                {"classes": 3, "d2": 70001},
                {"classes": 33001, "d2": 3},
                {"rows": 3, "d1": 5, "classes": 70, "d2": 67},
            ],
            rounding={"rows": 4096, "classes": 8},
            memory={"rows": 2560, "classes": 8192},
            benchmark=[
                {"rows": 4096, "classes": 8080},
                {"rows": 8192, "classes": 32000},
                {"rows": 4096, "classes": 128256},
            ],
        ),
        directed_cases=[
            direct_case(Clause.SIZES, {"rows": 1, "classes": 2**20 + 3}, data={"input": "rising"}),
            direct_case(Clause.MASKED, {"rows": 4, "classes": 70000}, data={"input": "masked_head"}),
            direct_case(Clause.ACCUMULATION, {"rows": 2, "classes": 140000}, data={"input": "constant"}),
            direct_case(
                Clause.ACCUMULATION, {"rows": 1, "classes": 140000}, data={"input": "leading"}, dtypes=["float32"]
            ),
            direct_case(Clause.WORKLOADS, {"rows": 4096, "classes": 8080}, data={"upstream": "random"}),
            direct_case(Clause.WORKLOADS, {"rows": 2048, "classes": 128256}, data={"upstream": "random"}),
        ],
    )
]
