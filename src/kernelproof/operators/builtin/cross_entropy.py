from typing import TYPE_CHECKING, Any

from ...goldens.cross_entropy import cross_entropy
from ...schema.case import Case
from ...schema.clause import Clause
from ..distributions import (
    SUBNORMAL_RECIPROCAL_COUNT,
    Sampler,
)
from ..invalid_arguments import (
    reshape_incompatibly,
)
from ..parameters import Argument, Axis, Option, Output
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

if TYPE_CHECKING:
    from ...tensors.factory import TensorFactory

LOGIT_AXES, ROW_AXES = ("rows", "classes", "d1", "d2", "d3"), ("rows", "d1", "d2", "d3")


def _sample_one_hot(factory: "TensorFactory") -> Any:
    return (
        factory.get_positions("classes")
        == factory.sample_boundary_indices(factory.get_size("classes"), factory.get_shape_without("classes"))
    ) * 1.0


PROBABILITIES: dict[str, Sampler] = {
    "softmax": lambda factory: factory.sample_normal().softmax(factory.get_dim("classes")),
    "one_hot": _sample_one_hot,
    "unnormalised": lambda factory: factory.sample_uniform(0, 1) / factory.get_size("classes"),
}


def _has_soft_targets(case: Case) -> bool:
    return "probabilities" in case.given


def _make_sizes(rows: int, classes: int, **other_sizes: int) -> dict[str, int]:
    return {"rows": rows, "classes": classes, **other_sizes}


VOCABULARIES = ((8192, 32000), (8192, 50257), (8192, 128256), (4096, 262144))
ALL_OPTIONS = {"ignore_index": 1, "label_smoothing": 0.1, "z_loss": 1e-4, "softcap": 30.0}
WORKLOADS = [
    *(
        direct_case(Clause.WORKLOADS, _make_sizes(4096, classes), options=options, data={"target": "ascending"})
        for classes in (8080, 8192)
        for reduction in ({}, {"reduction": "sum"}, {"reduction": "none"})
        for options in (reduction, reduction | {"return_log_probs": True})
    ),
    *(
        direct_case(Clause.WORKLOADS, _make_sizes(*sizes), **fields)
        for sizes in VOCABULARIES
        for fields in (
            {"data": {"upstream": "scaled"}},
            {"options": ALL_OPTIONS, "given": ("weight",), "data": {"target": "some_ignored", "upstream": "random"}},
        )
    ),
    direct_case(
        Clause.WORKLOADS, _make_sizes(16800, 128256), options={"reduction": "none"}, dtypes=["bfloat16"]
    ),  # more than 2^31 elements
    direct_case(Clause.WORKLOADS, _make_sizes(2, 2**24 + 4), data={"target": "last"}, dtypes=["bfloat16"]),
]

OPERATORS = [
    Operator(
        name="cross_entropy",
        golden=cross_entropy,
        axes={"rows": Axis(0), "classes": Axis(), "d1": Axis(0), "d2": Axis(), "d3": Axis()},
        ranks=[("rows", "classes"), ("classes",), LOGIT_AXES[:3], LOGIT_AXES[:4], LOGIT_AXES],
        batch_axis="rows",
        class_axis="classes",
        reduction_option="reduction",
        arguments=[
            Argument("input", LOGIT_AXES, LOGITS),
            Argument(
                "target",
                ROW_AXES,
                LABELS,
                dtype="int64",
                role="label",
                typical_distribution="some_ignored",
                when=lambda case: not _has_soft_targets(case),
            ),
            Argument("target", LOGIT_AXES, PROBABILITIES, when=_has_soft_targets),
            CLASS_WEIGHTS,
        ],
        outputs=[
            Output("loss", ROW_AXES, is_loss=True, may_be_float32=True),
            Output(
                "log_probs",
                LOGIT_AXES,
                may_be_float32=True,
                may_be_saved=True,
                when=lambda case: "return_log_probs" in case.options,
            ),
        ],
        options=LOSS_OPTIONS | {"return_log_probs": Option(False, (True,), sampling_period=4, extension=True)},
        variants=["probabilities"],
        normalize_options=lambda case: case.remove_feature("options.ignore_index") if _has_soft_targets(case) else case,
        invalid_arguments=make_invalid_loss_arguments("input", 1)
        | {"targets_refolded": reshape_incompatibly("target")},
        sizes=SampleSizes(
            small=_make_sizes(6, 37),
            medium=[_make_sizes(16, 256), _make_sizes(3, 4500)],
            edge=[
                *(_make_sizes(3, classes) for classes in (1, 2, 1025, 2049, 4096, 8193, 16385, 32769)),
                *(_make_sizes(2, classes) for classes in (50257, 65537, 128256)),
                _make_sizes(1, 262147),
                *(
                    _make_sizes(rows, classes)
                    for rows, classes in ((1, 9), (129, 130), (1025, 7), (4099, 5), (70001, 2))
                ),
                _make_sizes(2, 3, d1=33001),
                _make_sizes(3, 70, d1=17, d2=9),
            ],
            rounding=_make_sizes(4096, 8),
            memory=_make_sizes(2560, 8192),
            benchmark=[_make_sizes(4096, 8080), *(_make_sizes(*sizes) for sizes in VOCABULARIES)],
        ),
        directed_cases=[
            direct_case(Clause.SIZES, _make_sizes(1, 2**20 + 3), data={"input": "rising", "target": "last"}),
            *(
                direct_case(Clause.RANGE, _make_sizes(400, 520), data={"target": name})
                for name in IGNORED_BLOCK_DISTRIBUTIONS
            ),
            direct_case(Clause.MASKED, _make_sizes(4, 70000), data={"input": "masked_head", "target": "last"}),
            direct_case(Clause.UPSTREAM, _make_sizes(512, 1024), data={"upstream": "scaled"}),
            direct_case(
                Clause.UPSTREAM,
                _make_sizes(SUBNORMAL_RECIPROCAL_COUNT, 2),
                data={"upstream": "scaled"},
                dtypes=["float16"],
            ),
            # Only label smoothing contributes to the gradient, and its term for each class is subnormal in float16.
            direct_case(
                Clause.RANGE,
                _make_sizes(2, 70000),
                data={"input": "certain", "upstream": "scaled"},
                options={"label_smoothing": 0.01},
            ),
            direct_case(Clause.ACCUMULATION, _make_sizes(10000, 24), data={"input": "wide"}),
            # Any tile's sum of these losses overflows float16, but their mean does not.
            direct_case(Clause.ACCUMULATION, _make_sizes(1100, 8), data={"input": "large"}, dtypes=["float16"]),
            direct_case(Clause.ACCUMULATION, _make_sizes(70001, 2), data={"input": "constant"}, given=("weight",)),
            # The total of the class weights overflows float16, for any values of the two weights.
            direct_case(Clause.ACCUMULATION, _make_sizes(270001, 2), given=("weight",), dtypes=["float16"]),
            direct_case(
                Clause.ACCUMULATION, _make_sizes(70001, 2), data={"input": "constant"}, options={"z_loss": 0.05}
            ),
            direct_case(Clause.ACCUMULATION, _make_sizes(2, 140000), data={"input": "constant"}),
            direct_case(Clause.ACCUMULATION, _make_sizes(1, 140000), data={"input": "leading"}, dtypes=["float32"]),
            direct_case(
                Clause.ACCUMULATION,
                _make_sizes(2, 140000),
                data={"input": "constant"},
                options={"label_smoothing": 0.5},
            ),
            direct_case(
                Clause.ACCUMULATION, _make_sizes(2, 140000), given=("weight",), options={"label_smoothing": 0.5}
            ),
            *WORKLOADS,
        ],
    )
]
