"""What the runner and the sandbox need to know about a scenario, without importing it."""

from typing import Literal

from ..serialization import FrozenModel

PLAIN_SCENARIO = "values"  # one forward and one backward, compared with the reference
VALID_CALL_SCENARIO = "right_call"  # the same call without the case's invalid argument, and with no comparison


class ScenarioSpec(FrozenModel):
    shrink_attempts: int = 80
    """The most cases that shrinking may try. It is 0 where a smaller case would ask another question."""
    timeout_factor: float = 1
    is_single_call: bool = False
    """Whether it makes one call. It is then repeated with other autotune configurations."""
    accepted_exit: Literal["abort", "crash"] | None = None
    """How a correct implementation may end the process. Such a scenario runs only after a valid call has worked."""
    needs_new_process: bool = False
    restarts_after_error: bool = False
    rereads_inputs: bool = False
    """Whether it uses an input again after a call, so that an overwritten input makes it fail too."""
    fails_after: str | None = None
    """The scenario whose failure explains this one's."""
