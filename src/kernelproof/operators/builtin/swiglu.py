from ...goldens.swiglu import swiglu
from ...schema.clause import Clause
from ..distributions import (
    make_normal,
)
from ..invalid_arguments import (
    double_dimension,
    truncate_dimension,
)
from ..parameters import Argument, Axis, Output
from ..samples import SampleSizes, direct_case
from ..spec import Operator
from .linear_layers import ACTIVATIONS, MATRICES

BIASES = {"normal": make_normal(), "wide": make_normal(10), "negative": make_normal(30, mean=-60)}
CANCELLING = {"x": "offset", "w1": "centred", "w2": "centred"}
ALL_BIASES = ("b1", "b2", "b3")


def _make_layer_arguments(number: int, output_axis: str, input_axis: str) -> list[Argument]:
    return [
        Argument(f"w{number}", (output_axis, input_axis), MATRICES, role="parameter", may_share=number == 2),
        Argument(f"b{number}", (output_axis,), BIASES, optional=True, role="parameter", may_share=number == 2),
    ]


def _make_sizes(rows: int, features: int, hidden: int, out: int | None = None) -> dict[str, int]:
    return {"rows": rows, "in": features, "hidden": hidden, "out": out or features}


MODELS = (
    (9456, 1536, 2736),
    (4440, 1536, 2736),
    (4728, 1536, 2736),
    (4728, 1536, 1024),
    (32768, 2048, 5632),
    (32768, 8192, 22016),
)
WORKLOADS = [
    direct_case(
        Clause.WORKLOADS,
        _make_sizes(*sizes),
        given=given,
        data={"upstream": "random"},
        autocast=autocast,
        dtypes=[dtype],
    )
    for sizes in MODELS
    for dtype, autocast in (("bfloat16", None), ("float16", None), ("float16", "float32_inputs"))
    for given in ((), ALL_BIASES)
]

OPERATORS = [
    Operator(
        name="swiglu",
        golden=swiglu,
        axes={
            "rows": Axis(0),
            "steps": Axis(0),
            "in": Axis(max_size=5000),
            "hidden": Axis(),
            "out": Axis(max_size=5000),
        },
        ranks=[("rows", "in", "hidden", "out"), ("in", "hidden", "out"), ("rows", "steps", "in", "hidden", "out")],
        batch_axis="rows",
        has_matmul=True,
        arguments=[
            Argument("x", ("rows", "steps", "in"), ACTIVATIONS),
            *_make_layer_arguments(1, "hidden", "in"),
            *_make_layer_arguments(2, "hidden", "in"),
            *_make_layer_arguments(3, "out", "hidden"),
        ],
        outputs=[Output("output", ("rows", "steps", "out"))],
        intermediate_axes=("rows", "steps", "hidden"),
        invalid_arguments={
            "w1_too_narrow": truncate_dimension("w1", 1),
            "w2_too_wide": double_dimension("w2", 1),
            "w2_too_short": truncate_dimension("w2"),
            "w2_too_long": double_dimension("w2"),
            "w3_too_narrow": truncate_dimension("w3", 1),
            "w3_too_wide": double_dimension("w3", 1),
        },
        sizes=SampleSizes(
            small=_make_sizes(6, 5, 13),
            medium=[_make_sizes(32, 32, 32), _make_sizes(35, 40, 130, 33)],
            edge=[
                *(_make_sizes(3, 2, hidden) for hidden in (1, 1025, 4097, 22016, 65537)),
                *(_make_sizes(3, features, 5) for features in (1, 129, 1025, 8193)),
                *(
                    _make_sizes(*sizes)
                    for sizes in ((1, 4, 9), (129, 130, 257), (1025, 8, 7), (4099, 3, 5), (70001, 2, 2))
                ),
            ],
            rounding=_make_sizes(1024, 16, 16),
            memory=_make_sizes(4100, 32, 1024),
            benchmark=[_make_sizes(*sizes) for sizes in MODELS],
        ),
        directed_cases=[
            *(
                direct_case(Clause.ACCUMULATION, sizes, given=ALL_BIASES, data={"x": "alike", "upstream": upstream})
                for sizes, upstream in (
                    (_make_sizes(4099, 2, 3), "ones"),
                    (_make_sizes(300000, 1, 2), "small"),
                    (_make_sizes(300000, 1, 2), "ones"),
                )
            ),
            direct_case(Clause.ACCUMULATION, _make_sizes(20000, 32, 40), data={"upstream": "random"}),
            # This gives hundreds of chunks, even if the kernel derives the chunk size from the element count.
            direct_case(
                Clause.ACCUMULATION,
                _make_sizes(40000, 1, 520),
                given=ALL_BIASES,
                data={"x": "alike"},
                dtypes=["bfloat16"],
            ),
            *(
                direct_case(
                    Clause.ACCUMULATION, sizes, data={"x": "alike", "w1": first, "w2": first, "w3": "averaging"}
                )
                for sizes, first in (
                    (_make_sizes(2, 20000, 3, 2), "averaging"),
                    (_make_sizes(2, 140000, 3, 2), "averaging"),
                    (_make_sizes(2, 2, 70000), "positive"),
                )
            ),
            direct_case(
                Clause.ACCUMULATION, _make_sizes(2, 2, 3, 140000), data={"w3": "positive"}, dtypes=["bfloat16"]
            ),
            direct_case(Clause.RANGE, _make_sizes(6, 5, 13), data=CANCELLING),
            direct_case(Clause.AUTOCAST, _make_sizes(6, 5, 13), data=CANCELLING, autocast="float32_inputs"),
            # float16 must hold the input's gradient, so the data is normal or the input is frozen.
            direct_case(Clause.AUTOCAST, _make_sizes(6, 5, 13), autocast="float16_input", dtypes=["bfloat16"]),
            *(
                direct_case(
                    Clause.AUTOCAST,
                    _make_sizes(6, 5, 13),
                    autocast="float16_input",
                    data={"w3": name},
                    frozen=("x",),
                    dtypes=["bfloat16"],
                )
                for name in ("minute", "vast")
            ),
            direct_case(Clause.TRAINING_PEAK, _make_sizes(10, 512, 4096), frozen=("w1", "w2", "w3")),
            *WORKLOADS,
        ],
    )
]
