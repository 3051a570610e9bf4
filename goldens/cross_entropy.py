"""Cross entropy.

With logits z, log-probabilities lp, class weights w and target distribution t, a row's target masses are
q = ((1 - smoothing) t + smoothing / C) w, and its loss is -sum(q lp) + z_loss logsumexp(z)^2.
"""

import math
from dataclasses import dataclass
from functools import reduce

from array_api_compat import array_namespace, device

from .log_softmax import Softmax, move_class_axis
from .precision import EXACT, Array, Batch, BoundedValue, Precision, UnspecifiedResultError, Upstream, get_total_count
from .softcap import Softcap


@dataclass(frozen=True)
class Options:
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    softcap: float | None = None


class CrossEntropy:
    """Evaluates the loss on `logits` whose last axis is the classes. Per-row values keep that axis, with size 1."""

    def __init__(
        self,
        logits: Array,
        target: Array,
        weight: Array | None,
        options: Options,
        precision: Precision,
        batch: Batch | None,
        logit_error: Array | None = None,
    ) -> None:
        xp = self.xp = array_namespace(logits)
        self.options, self.precision, self.has_weights = options, precision, weight is not None
        self.softcap = None if options.softcap is None else Softcap(logits, options.softcap, precision, logit_error)
        self.logits, logit_error = (logits, logit_error) if self.softcap is None else self.softcap.capped[:2]
        self.softmax = Softmax(self.logits, precision, logit_error)
        class_count, smoothing = logits.shape[-1], options.label_smoothing
        self.weight = xp.ones(class_count, dtype=logits.dtype, device=device(logits)) if weight is None else weight
        self.row_count = get_total_count(math.prod(logits.shape[:-1]), logits, batch)
        self.has_probabilities = target.ndim == logits.ndim
        self.has_dense_targets = self.has_probabilities or smoothing > 0

        if self.has_probabilities:
            self.valid_mask, distribution = xp.ones_like(logits[..., :1]), target
            self.valid_count = self.total_weight = float(self.row_count)
        else:
            self.valid_mask = xp.astype(target != options.ignore_index, logits.dtype)[..., None]
            distribution = (target[..., None] == xp.arange(class_count, device=device(logits))) * self.valid_mask
            labels = target if batch is None else batch.labels
            labels = labels[labels != options.ignore_index]
            self.valid_count, self.total_weight = float(len(labels)), float(xp.sum(self.weight[labels]))
        self.target_mass = distribution * ((1 - smoothing) * self.weight)
        self.removed_mass = distribution * (smoothing * self.weight) if smoothing else None
        if smoothing:
            self.target_mass = self.target_mass + self.valid_mask * (smoothing / class_count * self.weight)

        is_masked = logits == -xp.inf
        if bool(is_masked.any()) and (self.has_dense_targets or bool((is_masked & (distribution != 0)).any())):
            raise UnspecifiedResultError("a masked class has target mass")
        self.is_mean = options.reduction == "mean"
        if self.is_mean and self.valid_count and not self.total_weight:
            raise UnspecifiedResultError("the class weights of the targets add up to zero")
        divides = self.is_mean and self.valid_count
        self.divisor, self.penalty_divisor = (self.total_weight, self.valid_count) if divides else (1.0, 1.0)
        # The divisor of a mean may be rounded, and with class weights it is itself a long sum.
        weight_sum_rtol = self.has_weights * precision.get_sum_rtol(self.row_count)
        self.divisor_rtol = self.is_mean * (precision.intermediate.rtol + weight_sum_rtol)

    def compute_loss(self) -> BoundedValue:
        xp, softmax, precision, q = self.xp, self.softmax, self.precision, self.target_mass
        rounding, terms = precision.intermediate, q * softmax.negative_log_probs
        losses, has_smoothing = softmax.sum_classes(terms), self.options.label_smoothing > 0
        error = softmax.sum_classes(q * softmax.log_probs.error) + (1 + has_smoothing) * rounding(losses)
        if self.has_dense_targets:  # a kernel may sum the weighted logits, and subtract that sum from logsumexp
            magnitude = losses + softmax.sum_classes(q * abs(self.logits))
            error = error + precision.get_sum_rtol(softmax.class_count) * magnitude
        if self.has_probabilities:
            mass_error = (has_smoothing or self.has_weights) * rounding(q)
            error = error + softmax.sum_classes(mass_error * softmax.negative_log_probs + rounding(terms))
        losses, error = losses / self.divisor, error / self.divisor

        if z_loss := self.options.z_loss:
            logsumexp, logsumexp_error = self._round_logsumexp()
            penalty = z_loss * logsumexp**2
            penalty_error = z_loss * (2 * abs(logsumexp) + logsumexp_error) * logsumexp_error + 2 * rounding(penalty)
            losses = losses + self.valid_mask * penalty / self.penalty_divisor
            error = error + self.valid_mask * (penalty_error + precision.arithmetic * penalty) / self.penalty_divisor
        if self.options.reduction == "none":
            return BoundedValue(losses[..., 0], error[..., 0])
        total = xp.sum(losses)
        if self.is_mean and not self.valid_count:
            return BoundedValue(total * xp.nan, total * 0, allow_zero=True)
        return BoundedValue(total, xp.sum(error) + (precision.get_sum_rtol(self.row_count) + self.divisor_rtol) * total)

    def _round_logsumexp(self) -> tuple[Array, Array]:
        value, error, _ = self.softmax.logsumexp
        return value, error + self.precision.intermediate(value)

    def _mask_upstream(self, upstream: Array) -> Array:
        return upstream[..., None] * self.valid_mask

    def _compute_log_probs_gradient(self, upstream: Array) -> BoundedValue:
        """Returns the gradient with respect to the log-probabilities: -q * `upstream` / divisor."""
        rounding, scale = self.precision.intermediate, self._mask_upstream(upstream) / self.divisor
        value = -scale * self.target_mass
        error = rounding(value) + self.divisor_rtol * abs(value)
        if self.is_mean and (self.has_weights or self.has_dense_targets):
            error = error + rounding(scale) * self.target_mass
        if smoothing := self.options.label_smoothing:
            # An unfused program scales, divides and weights the smoothing term's gradient in separate steps.
            smoothing_term = scale * (smoothing / self.softmax.class_count)
            smoothing_error = rounding(smoothing_term * self.divisor) / self.divisor + rounding(smoothing_term)
            error = error + rounding(value) + smoothing_error * self.weight
            # A kernel may compute (p - 1) + smoothing in float32, so the mass that smoothing removes enters too.
            error = error + self.precision.arithmetic * abs(scale) * self.removed_mass
        if self.has_probabilities:
            error = error + abs(scale) * rounding(self.target_mass)
        return BoundedValue(value, error)

    def _compute_penalty_gradient(self, upstream: Array) -> BoundedValue:
        softmax, precision, rounding = self.softmax, self.precision, self.precision.intermediate
        logsumexp, logsumexp_error = self._round_logsumexp()
        scale = self._mask_upstream(upstream) / self.penalty_divisor
        z_scale = 2 * self.options.z_loss * scale
        factor = z_scale * logsumexp
        z_scale_error = 2 * (self.options.z_loss * rounding(scale) + rounding(z_scale / 2))
        factor_error = abs(z_scale) * logsumexp_error + z_scale_error * abs(logsumexp) + 2 * rounding(factor)
        p, p_error = softmax.probabilities, softmax.get_probability_error(softmax.log_probs.error + rounding(logsumexp))
        error = (abs(factor) + factor_error) * p_error + factor_error * p + precision.underflow * abs(factor)
        return BoundedValue(factor * p, error)

    def compute_logits_gradient(self, upstream: dict[str, Array]) -> BoundedValue:
        rounding, softmax = self.precision.intermediate, self.softmax
        loss, log_probs = upstream.get("loss"), upstream.get("log_probs")
        parts = []
        if loss is not None:
            value, error, _ = self._compute_log_probs_gradient(loss)
            if log_probs is not None:
                error = error + rounding(value + log_probs)
            parts.append(softmax.compute_gradient(value, error, dense=self.has_dense_targets))
            if self.options.z_loss:
                parts.append(self._compute_penalty_gradient(loss))
        if log_probs is not None:
            parts.append(softmax.compute_gradient(log_probs))
        if len(parts) > 1:  # an unfused program rounds each part before it adds them
            parts = [BoundedValue(part.value, part.error + rounding(part.value)) for part in parts]
        gradient = reduce(EXACT.add, parts)
        return gradient if self.softcap is None else self.softcap.compute_gradient(gradient)

    def get_cancelled_magnitude(self, upstream: dict[str, Array]) -> Array:
        """Returns the magnitude that cancels between the softmax term and the target term of the logits' gradient."""
        target_term = abs(self._compute_log_probs_gradient(upstream["loss"]).value)
        return 2 * self.xp.minimum(target_term, self.softmax.probabilities * self.softmax.sum_classes(target_term))

    def compute_target_gradient(self, upstream: dict[str, Array]) -> BoundedValue:
        rounding, softmax = self.precision.intermediate, self.softmax
        scale = self._mask_upstream(upstream["loss"]) / self.divisor if "loss" in upstream else 0 * self.valid_mask
        weight = (1 - self.options.label_smoothing) * self.weight
        value = scale * weight * softmax.negative_log_probs
        error = abs(scale) * weight * softmax.log_probs.error + self.divisor_rtol * abs(value)
        scale_error = rounding(scale) * weight + rounding(scale * self.weight)
        error = error + scale_error * softmax.negative_log_probs + rounding(value)
        return BoundedValue(value, error + self.precision.underflow)


def cross_entropy(
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    return_log_probs: bool = False,
    upstream: Upstream = None,
    precision: Precision = EXACT,
    batch: Batch | None = None,
    **options: Array,
) -> dict[str, BoundedValue]:
    xp, dim = array_namespace(input), min(1, input.ndim - 1)

    def move_classes_last(array: Array) -> Array:
        return xp.moveaxis(array, dim, -1) if array.ndim == input.ndim else array

    logits, target = move_classes_last(input), move_classes_last(target)
    evaluator = CrossEntropy(logits, target, weight, Options(**options), precision, batch)
    results = {"log_probs": evaluator.softmax.log_probs} if return_log_probs else {}
    if upstream:
        gradients = {name: move_classes_last(gradient) for name, gradient in upstream.items()}
        results["grad_input"] = evaluator.compute_logits_gradient(gradients)
        if evaluator.has_probabilities:
            results["grad_target"] = evaluator.compute_target_gradient(gradients)
    return {"loss": evaluator.compute_loss()} | {name: move_class_axis(result, dim) for name, result in results.items()}
