"""Evaluates an operator's golden: in numpy, or for a large case in blocks of rows on the device."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from array_api_compat import array_namespace
from torch import Tensor

from ..arrays import Rows, to_float64
from ..comparison.bounds import compute_error_ratios
from ..comparison.expected import ExpectedBlock
from ..errors import PlatformLimitError
from ..goldens.precision import EXACT, Array, Batch, BoundedValue, Precision, Rounding
from ..operators.parameters import count_elements
from ..operators.spec import Operator
from ..schema.case import Case

# These limit the element count of the largest array in one evaluation of a golden.
HOST_BLOCK_ELEMENTS, DEVICE_BLOCK_ELEMENTS = 2**21, 2**25
MAX_REPEATED_ELEMENTS = 2**26  # a larger tensor is not searched for equal rows
SAMPLED_ROW_COUNT, SAMPLED_PARAMETER_ROW_COUNT = 6, 64
CROSS_CHECK_RATIO = 1e-3  # the fraction of a bound by which the device's golden may differ from numpy's


@cache
def has_float64(device: torch.device) -> bool:
    try:
        return bool(torch.tensor(1 + 2**-40, dtype=torch.float64, device=device).exp().log() > 1)
    except (RuntimeError, TypeError):
        return False


class GoldenReference:
    """The `Reference` that an operator's golden gives.

    Args:
        values: the inputs and upstream gradients of `case`, by name.
        upstreams: the name of the upstream gradient of each output that is differentiated.
        device: where the implementation runs. A large case is evaluated there too.
        cross_check: whether numpy recomputes a sample of what the device evaluated.
    """

    def __init__(
        self,
        operator: Operator,
        case: Case,
        values: Mapping[str, Tensor],
        upstreams: Mapping[str, str],
        device: torch.device,
        *,
        cross_check: bool = True,
    ) -> None:
        self.operator, self.case, self.values, self.upstreams = operator, case, values, upstreams
        batch_axis = operator.batch_axis
        self.cross_check, self.row_count = cross_check, case.sizes.get(batch_axis or "", 1)
        axes = {argument.name: argument.axes for argument in operator.get_tensors(case)}
        axes |= {f"grad_{name}": axes[name] for name in axes}
        axes |= {output.name: operator.get_output_axes(case, output) for output in operator.get_outputs(case)}
        self.names_with_rows = {name for name in axes if batch_axis in axes[name] and batch_axis in case.sizes}

        is_large = operator.get_max_element_count(case) > HOST_BLOCK_ELEMENTS and device.type != "cpu"
        self.device = device if is_large and has_float64(device) else None
        self.is_sampled = is_large and self.device is None and self.row_count > SAMPLED_ROW_COUNT
        all_axes = (operator.intermediate_axes, *axes.values())
        max_element_count = max((count_elements(case, names) for names in all_axes if batch_axis in names), default=1)
        block_elements = DEVICE_BLOCK_ELEMENTS if self.device else HOST_BLOCK_ELEMENTS
        self.block_row_count = max(block_elements * self.row_count // max(max_element_count, 1), 1)
        self._whole_arrays: dict[tuple[str, torch.device | None], Array] = {}

    @property
    def has_independent_errors(self) -> bool:
        return self.operator.has_independent_errors(self.case)

    def evaluate_golden(
        self, precision: Precision, rows: Rows = None, device: torch.device | None = None, step: int = 1
    ) -> dict[str, BoundedValue]:
        """Returns the results for `rows`. Of a parameter's gradient, only every `step`-th row is computed."""
        inputs = self.operator.get_inputs(self.case)
        arrays = {argument.name: self._get_array(argument.name, rows, device) for argument in inputs}
        arguments, keywords = self.operator.bind_arguments(self.case, arrays)
        upstream = {output: self._get_array(name, rows, device) for output, name in self.upstreams.items()}
        label_name = self.operator.get_label_name(self.case)
        labels: Any = self._get_array(label_name, None, device) if label_name else None
        batch = None if rows is None else Batch(self.row_count, labels, step)
        with np.errstate(all="ignore"):
            results = self.operator.golden(*arguments, **keywords, upstream=upstream, precision=precision, batch=batch)
            for aliased_names in self.operator.get_aliased_arguments(self.case).items() if upstream else ():
                # Both gradients are rounded before autograd adds them, and their errors are correlated.
                names = [f"grad_{name}" for name in aliased_names]
                total = EXACT.add(*(precision.round_to_operand(results[name]) for name in names))
                results |= dict.fromkeys(names, total)
        return results

    def iterate_blocks(self, precision: Precision) -> Iterator[ExpectedBlock]:
        """Yields every result. A result that has rows may come in several blocks, and a sum over the rows in one."""
        if self.is_sampled:
            sample, rows = self._evaluate_sample(precision, None), self._get_sampled_rows()
            yield from (ExpectedBlock(name, sample[name], rows) for name in sample if name in self.names_with_rows)
        elif self.device and self.cross_check and not precision.typical:
            with ThreadPoolExecutor(1) as host:  # numpy's sample takes as long as all of the device's work
                host_sample = host.submit(self._evaluate_sample, precision, None)
                yield from self._iterate_all_rows(precision)
            yield from self._iterate_cross_checks(precision, host_sample.result())
        else:
            yield from self._iterate_all_rows(precision)

    def _get_array(self, name: str, rows: Rows, device: torch.device | None) -> Array:
        if rows is not None and name in self.names_with_rows:
            return to_float64(self.values[name], rows, device)
        if (name, device) not in self._whole_arrays:
            self._whole_arrays[name, device] = to_float64(self.values[name], None, device)
        return self._whole_arrays[name, device]

    def _iterate_all_rows(self, precision: Precision) -> Iterator[ExpectedBlock]:
        if self.block_row_count >= self.row_count:
            yield from (ExpectedBlock(*item) for item in self.evaluate_golden(precision, None, self.device).items())
        elif not precision.typical and self._has_equal_rows():
            yield from self._iterate_repeated_row(precision)
        else:
            sums: dict[str, BoundedValue] = {}
            for start in range(0, self.row_count, self.block_row_count):
                rows = range(start, min(start + self.block_row_count, self.row_count))
                for name, expected in self.evaluate_golden(precision, rows, self.device).items():
                    if name in self.names_with_rows:
                        yield ExpectedBlock(name, expected, rows)
                    else:
                        sums[name] = precision.add(sums[name], expected) if name in sums else expected
                    del expected  # a parameter's gradient can take gigabytes, which the next block needs
            yield from (ExpectedBlock(*item) for item in sums.items())

    def _has_equal_rows(self) -> bool:
        names = (argument.name for argument in self.operator.get_tensors(self.case))
        tensors = [self.values[name] for name in names if name in self.names_with_rows]
        return all(tensor.numel() <= MAX_REPEATED_ELEMENTS and bool((tensor == tensor[:1]).all()) for tensor in tensors)

    def _iterate_repeated_row(self, precision: Precision) -> Iterator[ExpectedBlock]:
        """Evaluates only the first row, which makes long sums of equal terms cheap to check."""
        for name, (value, error, allow_zero) in self.evaluate_golden(precision, range(1), self.device).items():
            if name in self.names_with_rows:
                xp, shape = array_namespace(value), (self.row_count, *value.shape[1:])
                yield ExpectedBlock(name, BoundedValue(xp.broadcast_to(value, shape), xp.broadcast_to(error, shape)))
            else:
                yield ExpectedBlock(name, BoundedValue(self.row_count * value, self.row_count * error, allow_zero))

    def _get_sampled_rows(self) -> Rows:
        rows = np.linspace(0, self.row_count - 1, min(SAMPLED_ROW_COUNT, self.row_count)).astype(int).tolist()
        return rows if self.names_with_rows else None

    def _evaluate_sample(self, precision: Precision, device: torch.device | None) -> dict[str, BoundedValue]:
        """Returns the results of a few rows, and their contribution to some rows of each parameter's gradient."""
        parameter_row_counts = [
            len(self.values[argument.name])
            for argument in self.operator.get_inputs_requiring_grad(self.case)
            if argument.parameter and argument.name not in self.names_with_rows
        ]
        step = max(parameter_row_counts, default=0) // SAMPLED_PARAMETER_ROW_COUNT + 1
        return self.evaluate_golden(precision, self._get_sampled_rows(), device, step)

    def _iterate_cross_checks(self, precision: Precision, sample: dict[str, BoundedValue]) -> Iterator[ExpectedBlock]:
        """Verifies the device's golden against numpy's `sample`, so that no device is only compared with itself."""
        device_sample, rows = self._evaluate_sample(precision, self.device), self._get_sampled_rows()
        for name, expected in sample.items():
            for device_array, host_array in zip(device_sample[name][:2], expected[:2], strict=True):
                tight = BoundedValue(np.asarray(host_array), CROSS_CHECK_RATIO * expected.error + 1e-300)
                if (compute_error_ratios(to_float64(device_array), tight, Rounding())[0] > 1).any():
                    raise PlatformLimitError(
                        f"the device's float64 disagrees with numpy on {name}, so it cannot run the golden"
                    )
            if name in self.names_with_rows or rows is None:
                yield ExpectedBlock(name, expected, rows, is_cross_check=True)
