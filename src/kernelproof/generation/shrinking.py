"""Shrinks a failing case. It works on the case itself, so fixed cases and crashes shrink as random cases do."""

from collections.abc import Callable, Iterator

from ..operators.spec import Operator
from ..schema.case import Case


def _generate_simpler_cases(case: Case, operator: Operator) -> Iterator[Case]:
    yield from map(case.remove_feature, case.get_features())
    for axes in operator.ranks[:1]:
        if set(axes) < set(case.sizes):
            yield case.replace_fields(sizes={axis: case.sizes[axis] for axis in axes})


def shrink_case(case: Case, operator: Operator, fails: Callable[[Case], bool], attempts: int) -> Case:
    """Returns the simplest case found within `attempts` calls of `fails`. It adds no feature and grows no axis."""
    visited = {repr(case)}

    def try_candidate(candidate: Case) -> bool:
        nonlocal case
        candidate = operator.normalize_case(candidate)
        # A constraint can round up another axis, or this axis past its current size.
        is_larger = any(size > max(case.sizes[axis], 1) for axis, size in candidate.sizes.items())
        if is_larger or repr(candidate) in visited or len(visited) > attempts:
            return False
        visited.add(repr(candidate))
        if failed := fails(candidate):
            case = candidate
        return failed

    def shrink_axis(axis: str) -> None:
        # The search starts at size 1, since small cases are cheap and reproduce most failures.
        passing_size, size = 0, 1
        while size < case.sizes[axis] and not try_candidate(case.extend_fields(sizes={axis: size})):
            passing_size, size = size, 2 * size if size < 4 else 4 * size
        while case.sizes[axis] - passing_size > 1 and len(visited) <= attempts:
            middle = (passing_size + case.sizes[axis]) // 2
            if not try_candidate(case.extend_fields(sizes={axis: middle})):
                passing_size = middle

    previous_case = None
    while case != previous_case:
        previous_case = case
        while any(try_candidate(candidate) for candidate in _generate_simpler_cases(case, operator)):
            pass
        for axis in sorted(case.sizes, key=case.sizes.__getitem__, reverse=True):
            shrink_axis(axis)
    return case
