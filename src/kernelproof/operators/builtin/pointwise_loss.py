from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...goldens import pointwise_loss as goldens
from ...schema.clause import Clause
from ..distributions import (
    SUBNORMAL_RECIPROCAL_COUNT,
    Distribution,
    Purpose,
    Sampler,
    make_constant,
    make_normal,
    sample_extreme,
    sample_sparse,
    sample_tiny,
)
from ..invalid_arguments import (
    INVALID_REDUCTIONS,
    InvalidArgument,
    double_dimension,
    replace_option,
    reshape_incompatibly,
    truncate_dimension,
)
from ..parameters import REDUCTION, Argument, Option, Output
from ..samples import direct_case
from ..spec import Operator
from .elementwise import AXES, SHAPES, make_sizes

if TYPE_CHECKING:
    from ...tensors.factory import TensorFactory


def _make_offset_from_input(sample_offset: Sampler) -> Sampler:
    return lambda factory: factory.get_values("input") + sample_offset(factory)


def _sample_threshold(factory: "TensorFactory") -> Any:
    options = factory.case.options
    return factory.sample_normal().sign() * options.get("beta", options.get("delta", 1.0))


def _sample_single_outlier(factory: "TensorFactory") -> Any:
    positions = factory.get_flat_positions()
    return (positions == max(positions.numel() - 2, 0)) * 300.0


INPUTS: dict[str, Sampler] = {
    "normal": make_normal(),
    "wide": Distribution(make_normal(100), purposes=[Purpose.OPTION_RANGE]),
    "offset": make_normal(mean=1000),
    "zeros": Distribution(make_constant(0.0), purposes=[Purpose.EQUAL_ROWS]),
    "one_to_two": Distribution(lambda factory: factory.sample_uniform(1, 2), independent_errors=True),
    "tiny": sample_tiny,
    "extreme": sample_extreme,
    "sparse": sample_sparse,
}
TARGETS: dict[str, Sampler] = {
    "normal": make_normal(),
    "equal": _make_offset_from_input(make_constant(0.0)),
    "partly_equal": Distribution(
        _make_offset_from_input(lambda factory: factory.sample_normal().relu()), purposes=[Purpose.OPTION_RANGE]
    ),
    "near": _make_offset_from_input(make_normal(0.01)),
    "at_threshold": Distribution(_make_offset_from_input(_sample_threshold), purposes=[Purpose.OPTION_THRESHOLD]),
    "around_threshold": _make_offset_from_input(
        lambda factory: _sample_threshold(factory) * factory.sample_uniform(0, 2)
    ),
    "shifted": Distribution(_make_offset_from_input(make_constant(0.7)), purposes=[Purpose.EQUAL_ROWS, Purpose.SMOOTH]),
    # The square of the difference overflows float16, but the mean of the squares does not.
    "one_differs": _make_offset_from_input(_sample_single_outlier),
    # Every difference from a number between 1 and 2 is then a tie, which must not always round one way.
    "half_spacing": Distribution(
        lambda factory: factory.make_full(-(2**-11 if factory.case.dtype == "float16" else 2**-8)),
        independent_errors=True,
    ),
    "opposite": lambda factory: -1.5 * factory.get_values("input"),
    "sparse": sample_sparse,
}


def _limit_inputs(max_magnitude: float) -> dict[str, Sampler]:
    """Limits the inputs to `max_magnitude`, since the sum of the losses must fit float32 even for a mean."""
    return INPUTS | {
        "extreme": lambda factory: sample_extreme(factory) * min(max_magnitude / factory.max_magnitude, 1.0)
    }


def _make_loss(
    name: str,
    options: Mapping[str, Option] = {},
    invalid_arguments: Mapping[str, InvalidArgument] = {},
    inputs: Mapping[str, Sampler] = INPUTS,
    single_launch_options: Mapping[str, float] | None = {},
) -> Operator:
    return Operator(
        name=name,
        golden=getattr(goldens, name),
        arguments=[
            Argument("input", AXES, inputs),
            Argument("target", AXES, TARGETS, role="parameter", may_share=True),
        ],
        outputs=[Output("loss", AXES, is_loss=True, may_be_float32=True)],
        options={"reduction": REDUCTION, **options},
        reduction_option="reduction",
        invalid_arguments={
            **INVALID_REDUCTIONS,
            "target_too_narrow": truncate_dimension("target", -1),
            "target_too_wide": double_dimension("target", -1),
            "target_refolded": reshape_incompatibly("target"),
            "target_too_long": double_dimension("target"),
            **invalid_arguments,
        },
        directed_cases=[
            direct_case(
                Clause.ROUNDING,
                make_sizes(128, 128),
                options={"reduction": "none"},
                data={"input": "one_to_two", "target": "half_spacing", "upstream": "random"},
            ),
            # Out-of-range lanes that clamp their index would repeat a single element.
            *(
                direct_case(Clause.NAN, {"columns": columns}, data={argument: "inf"})
                for columns, argument in ((1, "input"), (1, "target"), (37, "input"), (140000, "input"))
            ),
            direct_case(Clause.SIZES, {"columns": 2**20 + 3}, data={"target": "one_differs"}),
            *(
                direct_case(
                    Clause.RANGE,
                    make_sizes(6, 37),
                    options={option: threshold, "reduction": "none"},
                    data={"input": "zeros", "target": "around_threshold"},
                    dtypes=["float32", "bfloat16"],
                )
                for option in options
                for threshold in (1e-9, 1e9)
            ),
            # float16 holds these results, but not the option.
            *(
                direct_case(
                    Clause.RANGE,
                    make_sizes(6, 37),
                    options={option: threshold, "reduction": "none"},
                    data={"input": "wide", "upstream": "scaled"},
                    dtypes=["float16"],
                )
                for option in options
                for threshold in (1e-7, 1e5)
            ),
            *(
                direct_case(
                    Clause.RANGE, make_sizes(6, 37), options=case_options, data={"input": "sparse", "target": "sparse"}
                )
                for case_options in ({}, dict(single_launch_options or {}))
            ),
            direct_case(Clause.RANGE, make_sizes(6, 37), data={"input": "offset", "target": "near"}),
            direct_case(Clause.RANGE, make_sizes(6, 37), data={"input": "extreme", "target": "opposite"}),
            direct_case(
                Clause.RANGE, make_sizes(6, 37), data={"input": "tiny", "target": "opposite", "upstream": "scaled"}
            ),
            direct_case(Clause.UPSTREAM, make_sizes(300, 1000), data={"target": "near", "upstream": "scaled"}),
            direct_case(
                Clause.UPSTREAM,
                {"columns": SUBNORMAL_RECIPROCAL_COUNT},
                data={"upstream": "scaled"},
                dtypes=["float16"],
            ),
            # A loss scaler reduces its scale only if the infinity reaches the gradient.
            *[
                direct_case(
                    Clause.UPSTREAM, make_sizes(6, 37), options={"reduction": "none"}, data={"upstream": "overflowing"}
                )
            ]
            * (name == "mse_loss"),
            direct_case(Clause.ACCUMULATION, make_sizes(300, 1000), data={"input": "zeros", "target": "shifted"}),
            direct_case(Clause.ACCUMULATION, make_sizes(30, 1000), options={"reduction": "sum"}),
            direct_case(Clause.WORKLOADS, make_sizes(8192, 16384), data={"upstream": "scaled"}),
            direct_case(
                Clause.WORKLOADS, make_sizes(4096, 4096), options={"reduction": "none"}, data={"upstream": "random"}
            ),
            direct_case(
                Clause.COMPILED, make_sizes(4, 5), options=dict(single_launch_options or {}), dtypes=["float32"]
            ),
            direct_case(Clause.COMPILED, make_sizes(4096, 4096), options=dict(single_launch_options or {})),
            *(
                []
                if single_launch_options is None
                else [direct_case(Clause.ONE_LAUNCH, make_sizes(4, 5), options=dict(single_launch_options))]
            ),
        ],
        **SHAPES,
    )


OPERATORS = [
    _make_loss(
        "smooth_l1_loss",
        {"beta": Option(1.0, (0.5, 0.0, 0.01, 3, 1000.0))},
        {"negative_beta": replace_option("beta", -1.0)},
        single_launch_options={"beta": 0.0},
    ),
    _make_loss(
        "huber_loss",
        {"delta": Option(1.0, (0.5, 0.01, 3, 1000.0))},
        {"zero_delta": replace_option("delta", 0.0), "negative_delta": replace_option("delta", -1.0)},
        inputs=_limit_inputs(1e27),
        single_launch_options=None,
    ),
    _make_loss("l1_loss"),
    _make_loss("mse_loss", inputs=_limit_inputs(1e15)),
]
