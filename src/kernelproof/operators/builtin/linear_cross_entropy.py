from typing import Any

from ...goldens.linear_cross_entropy import linear_cross_entropy
from ...schema.clause import Clause
from ..distributions import (
    SUBNORMAL_RECIPROCAL_COUNT,
)
from ..invalid_arguments import (
    double_dimension,
    truncate_dimension,
)
from ..parameters import Argument, Axis, Output
from ..samples import SampleSizes, direct_case
from ..spec import Operator
from .classification import (
    CLASS_WEIGHTS,
    IGNORED_BLOCK_DISTRIBUTIONS,
    LABELS,
    LOGITS,
    LOSS_OPTIONS,
    make_invalid_loss_arguments,
)
from .linear_layers import ACTIVATIONS, MATRICES

# A bias sets the logits of all rows at once, so it has their distributions, except those that overflow a product.
BIASES = {name: sampler for name, sampler in LOGITS.items() if name not in ("large", "extreme", "lowest", "mixed")}


def _make_sizes(rows: int, hidden: int, classes: int) -> dict[str, int]:
    return {"rows": rows, "hidden": hidden, "classes": classes}


def _run_unfused(input: Any, linear_weight: Any, target: Any) -> Any:
    from torch.nn import functional

    return functional.cross_entropy(functional.linear(input, linear_weight), target)


BIAS, SUM = ("linear_bias",), {"reduction": "sum"}
CANCELLING = {"input": "offset", "linear_weight": "centred"}
LLAMA = _make_sizes(8 * 2048, 4096, 128256)

OPERATORS = [
    Operator(
        name="linear_cross_entropy",
        golden=linear_cross_entropy,
        axes={"rows": Axis(0), "hidden": Axis(max_size=5000), "classes": Axis()},
        ranks=[("rows", "hidden", "classes")],
        batch_axis="rows",
        class_axis="classes",
        may_flatten_batch=True,
        reduction_option="reduction",
        has_matmul=True,
        arguments=[
            Argument("input", ("rows", "hidden"), ACTIVATIONS),
            Argument("linear_weight", ("classes", "hidden"), MATRICES, role="parameter"),
            Argument("target", ("rows",), LABELS, dtype="int64", role="label", typical_distribution="some_ignored"),
            Argument("linear_bias", ("classes",), BIASES, optional=True, keyword=True, role="parameter"),
            CLASS_WEIGHTS,
        ],
        outputs=[Output("loss", ("rows",), is_loss=True, may_be_float32=True)],
        intermediate_axes=("rows", "classes"),
        options=LOSS_OPTIONS,
        unfused=_run_unfused,
        invalid_arguments=make_invalid_loss_arguments("linear_weight", 0)
        | {
            "matrix_too_narrow": truncate_dimension("linear_weight", 1),
            "matrix_too_wide": double_dimension("linear_weight", 1),
        },
        sizes=SampleSizes(
            small=_make_sizes(6, 11, 37),
            medium=[_make_sizes(32, 64, 256), _make_sizes(3, 19, 4500)],
            edge=[
                *(_make_sizes(3, 5, classes) for classes in (1, 2, 1025, 2049, 8193, 32769, 50257)),
                *(_make_sizes(2, 2, classes) for classes in (65537, 131075)),
                *(_make_sizes(3, hidden, 9) for hidden in (1, 129, 1025, 4097, 16385)),
                *(
                    _make_sizes(*sizes)
                    for sizes in ((1, 4, 9), (129, 130, 131), (1025, 8, 7), (4099, 3, 5), (70001, 2, 2))
                ),
                _make_sizes(300, 9, 1100),
            ],
            rounding=_make_sizes(2048, 8, 8),
            memory=_make_sizes(8190, 16, 16384),
            benchmark=[_make_sizes(8192, 768, 50257), _make_sizes(8192, 4096, 128256), _make_sizes(8192, 2304, 256000)],
        ),
        directed_cases=[
            direct_case(
                Clause.MASKED,
                _make_sizes(2, 2, 70000),
                given=BIAS,
                data={"linear_bias": "masked_head", "target": "last"},
            ),
            direct_case(
                Clause.RANGE, _make_sizes(6, 11, 37), given=BIAS, data={"linear_bias": "confident", "target": "last"}
            ),
            *(
                direct_case(Clause.RANGE, _make_sizes(400, 3, 520), data={"target": name})
                for name in IGNORED_BLOCK_DISTRIBUTIONS
            ),
            direct_case(Clause.RANGE, _make_sizes(6, 11, 37), data=CANCELLING),
            direct_case(Clause.AUTOCAST, _make_sizes(6, 11, 37), data=CANCELLING, autocast="float32_inputs"),
            # Where the class vectors share an offset, the many small probabilities are what cancels it.
            direct_case(Clause.RANGE, _make_sizes(16, 16, 65536), data={"input": "small", "linear_weight": "offset"}),
            direct_case(Clause.RANGE, _make_sizes(256, 16, 16384), data={"input": "small", "linear_weight": "offset"}),
            direct_case(
                Clause.RANGE,
                _make_sizes(2, 2, 70000),
                given=BIAS,
                data={"linear_bias": "certain", "target": "last", "upstream": "scaled"},
                options={"label_smoothing": 0.01},
            ),
            direct_case(
                Clause.UPSTREAM,
                _make_sizes(SUBNORMAL_RECIPROCAL_COUNT, 1, 2),
                data={"upstream": "scaled"},
                dtypes=["float16"],
            ),
            direct_case(Clause.UPSTREAM, _make_sizes(512, 8, 1024), data={"upstream": "scaled"}),
            direct_case(Clause.UPSTREAM, _make_sizes(66000, 4, 8), data={"upstream": "scaled"}, given=BIAS),
            *(
                direct_case(
                    Clause.ACCUMULATION, sizes, given=BIAS, data={"input": "alike", "target": "last"}, options=options
                )
                for sizes, options in (
                    (_make_sizes(4099, 4, 5), SUM),
                    (_make_sizes(30000, 2, 3), SUM),
                    (_make_sizes(300000, 1, 2), {}),
                )
            ),
            direct_case(Clause.ACCUMULATION, _make_sizes(20000, 40, 32), options=SUM),
            # This gives hundreds of chunks, even if the kernel derives the chunk size from the element count.
            direct_case(
                Clause.ACCUMULATION,
                _make_sizes(66000, 2, 520),
                given=BIAS,
                data={"input": "alike", "target": "last"},
                dtypes=["bfloat16"],
            ),
            direct_case(
                Clause.ACCUMULATION, _make_sizes(2, 2, 270000), data={"input": "zeros", "linear_weight": "positive"}
            ),
            direct_case(
                Clause.ACCUMULATION,
                _make_sizes(1, 1, 140000),
                given=BIAS,
                data={"input": "zeros", "linear_bias": "leading"},
                dtypes=["float32"],
            ),
            *(
                direct_case(
                    Clause.ACCUMULATION,
                    _make_sizes(3, hidden, 5),
                    data={"input": "alike", "linear_weight": "averaging"},
                )
                for hidden in (20000, 140000)
            ),
            direct_case(Clause.TRAINING_PEAK, _make_sizes(10, 512, 8192), frozen=("linear_weight",)),
            direct_case(Clause.TRAINING_PEAK, _make_sizes(16380, 256, 8), frozen=("input",)),
            direct_case(Clause.WORKLOADS, LLAMA, autocast="float32_parameters", dtypes=["bfloat16"]),
            direct_case(Clause.WORKLOADS, _make_sizes(8192, 768, 50257), given=BIAS, data={"upstream": "scaled"}),
            direct_case(Clause.BELOW_UNFUSED, LLAMA, autocast="float32_parameters", dtypes=["bfloat16"]),
        ],
    )
]
