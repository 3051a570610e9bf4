from ...goldens.silu_mul import silu_mul
from ...schema.clause import Clause
from ..distributions import (
    make_constant,
    make_normal,
    sample_extreme,
    sample_sparse,
    sample_tiny,
)
from ..invalid_arguments import (
    double_dimension,
    reshape_incompatibly,
    truncate_dimension,
)
from ..parameters import Argument, Output
from ..samples import direct_case
from ..spec import Operator
from .elementwise import AXES, SHAPES, make_sizes

GATES = {
    "normal": make_normal(),
    "wide": make_normal(10),
    "large": make_normal(100),
    "negative": make_normal(2, mean=-10),
    "positive": make_normal(mean=20),
    "zeros": make_constant(0.0),
    "tiny": sample_tiny,
    "extreme": sample_extreme,
    "sparse": sample_sparse,
}
UPS = {
    "normal": make_normal(),
    "large": make_normal(300),
    "zeros": make_constant(0.0),
    "tiny": sample_tiny,
    "sparse": sample_sparse,
}

OPERATORS = [
    Operator(
        name="silu_mul",
        golden=silu_mul,
        arguments=[Argument("gate", AXES, GATES), Argument("up", AXES, UPS, may_share=True)],
        outputs=[Output("output", AXES)],
        invalid_arguments={
            "up_too_narrow": truncate_dimension("up", -1),
            "up_too_wide": double_dimension("up", -1),
            "up_refolded": reshape_incompatibly("up"),
            "up_too_long": double_dimension("up"),
        },
        directed_cases=[
            direct_case(Clause.SIZES, {"columns": 2**20 + 3}, data={"upstream": "random"}),
            # A product of two factors overflows float16, but that of all three does not.
            direct_case(
                Clause.RANGE, make_sizes(6, 37), data={"gate": "negative", "up": "large", "upstream": "scaled"}
            ),
            direct_case(Clause.RANGE, make_sizes(6, 37), data={"gate": "large", "up": "large"}),
            # A loss scaler reduces its scale only if the infinity reaches the gradient.
            direct_case(Clause.UPSTREAM, make_sizes(6, 37), data={"gate": "positive", "upstream": "overflowing"}),
            direct_case(Clause.WORKLOADS, make_sizes(8192, 14336), data={"upstream": "random"}),
            direct_case(Clause.WORKLOADS, make_sizes(8192, 14336), data={"upstream": "random"}, layouts={"up": "half"}),
        ],
        **SHAPES,
    )
]
