"""`Fit.message`: the status, the parameters concerned, and a remedy."""

__lazy_modules__ = ["jaxml.results"]

from collections.abc import Sequence

import numpy as np

from jaxml.diagnosis.optimiser_report import OptimiserReport
from jaxml.inference import constrained_scale, regularity
from jaxml.inference.fit_state import FitState
from jaxml.problems.solution import Solution
from jaxml.results import invalid_start
from jaxml.results.encoder import DataEncoder
from jaxml.results.member_encoders import MemberEncoders
from jaxml.runtime.arrays import Array, IntArray, take_leaves
from jaxml.status import Status, is_supremum_reached

_MAX_LISTED_NAME_COUNT = 6
_ONE_SIDED_LIMIT_HINT = ' confint(method="profile") gives a one-sided limit.'
_WHITENING_HINT = " The problem is ill-conditioned: try optimizer=jaxml.whitened(...)."


def format_status_message(
    state: FitState,
    encoder: DataEncoder,
    member_labels: Sequence[object] | None,
    member_encoders: MemberEncoders | None = None,
) -> str:
    """Return the text of `Fit.message`. `member_encoders` replaces `encoder` if it is given.

    `member_labels` is None for a single fit. For a batch, the text counts each status. It then has
    a line for each status other than `CONVERGED`, with the explanation for its first member.
    """
    if member_labels is None:
        text = _describe_member(state, encoder, 0)
    else:
        text = _describe_batch(state, encoder, member_labels, member_encoders)
    nonregular_indices = np.flatnonzero(state.nonregular_mask)
    limit = (
        state.get_violated_limit(int(nonregular_indices[0])) if len(nonregular_indices) else None
    )
    if limit is None:
        return text
    explanation = f"{regularity.describe_violation(limit)} Use a profile or bootstrap interval."
    if member_labels is None:
        return f"{text} {explanation}"
    member_list = _format_member_list(member_labels, nonregular_indices)
    return f"{text}\n{len(nonregular_indices):,} non-regular ({member_list}). {explanation}"


def format_status_counts(statuses: IntArray) -> str:
    """Return the count of each status that occurs, as in "8 CONVERGED, 2 SEPARATED"."""
    counts = np.bincount(statuses, minlength=len(Status))
    return ", ".join(f"{counts[status]:,} {status}" for status in Status if counts[status])


def _describe_batch(
    state: FitState,
    encoder: DataEncoder,
    member_labels: Sequence[object],
    member_encoders: MemberEncoders | None,
) -> str:
    statuses = state.solution.status
    member_count = len(statuses)
    if (statuses == Status.CONVERGED).all():
        return f"All {member_count:,} fits converged." if member_count > 1 else "The fit converged."
    counts_text = format_status_counts(statuses)
    lines = [f"Of {member_count:,} {'fit' if member_count == 1 else 'fits'}: {counts_text}."]
    if member_count > 1 and is_supremum_reached(statuses).all():
        lines = [f"All {member_count:,} fits reached their supremum: {counts_text}."]
    for status in Status:
        member_indices = np.flatnonzero(statuses == status)
        if status is Status.CONVERGED or not len(member_indices):
            continue
        first_index = int(member_indices[0])
        if member_encoders is not None:
            encoder = member_encoders.get_encoder(first_index)
        explanation = _describe_member(state, encoder, first_index, is_batch=True)
        member_list = _format_member_list(member_labels, member_indices)
        example = f"For {member_labels[first_index]}: {explanation}"
        lines.append(f"{len(member_indices):,} {status} ({member_list}). {example}")
    return "\n".join([*lines, *_list_batch_remedies(state)])


def _list_batch_remedies(state: FitState) -> list[str]:
    """Return advice on the `BOUNDARY` and `SEPARATED` members that keeps them testable."""
    statuses = state.solution.status
    spec = state.spec
    limit_mask = np.isin(statuses, (Status.BOUNDARY, Status.SEPARATED))
    remedies = []
    if (
        not (spec.is_penalised or spec.is_restricted)
        and np.isfinite(state.loglik[limit_mask]).any()
    ):
        remedies.append(
            "An estimate at a limit has no Wald test, but a finite loglik there is the supremum: "
            "test with jaxml.lr_test(null_fits, fits)."
        )
    predictors = spec.model.predictors
    supports_firth = len(predictors) == 1 and predictors[0].has_canonical_link
    if supports_firth and spec.penalty is None and (statuses == Status.SEPARATED).any():
        remedies.append(
            "For finite estimates that can be tested, refit the members in "
            "fits.select_members(fits.status == jaxml.Status.SEPARATED).groups with "
            "penalty=jaxml.firth()."
        )
    return remedies


def _describe_member(
    state: FitState, encoder: DataEncoder, member_index: int, is_batch: bool = False
) -> str:
    """With `is_batch`, omit the remedies that `_list_batch_remedies` replaces."""
    solution = take_leaves(state.solution, slice(member_index, member_index + 1))
    status = Status(solution.status[0])
    layout = encoder.layout
    if status is Status.INVALID_DATA:
        return f"{invalid_start.explain_invalid_start(state, encoder, member_index)}."
    get_advice = encoder.model.advice if status is not Status.CONVERGED else None
    if advice := get_advice and get_advice(layout.unpack_params(solution.position[0])):
        is_at_limit = is_batch and is_supremum_reached(status)
        return advice if is_at_limit else f"No maximum was confirmed. {advice}"
    steps_text = _format_step_count(solution.step_count[0])
    if status is Status.NOT_CONVERGED and state.spec.has_l1:
        return (
            f"The optimality conditions were not met in {steps_text}; params is the "
            "last iterate. If a scale such as sigma is falling to 0, hold it with fixed=. The "
            "density must also be smooth, with no kink of its own."
        )
    if status is Status.NOT_CONVERGED:
        return (
            _explain_custom_optimiser_failure(state.optimiser_report, solution, member_index)
            if state.optimiser_report is not None
            else _explain_default_solver_failure(solution)
        )
    if status is Status.CONVERGED and not solution.nonregular_mask.any():
        return f"Converged in {steps_text}.{_describe_maximum_count(solution.maximum_count[0])}"

    divergent_entries = _format_entry_list(
        encoder,
        constrained_scale.find_divergent_entries(layout, solution)[0],
        constrained_scale.compute_constrained_estimates(layout, solution)[0],
    )
    undetermined_entries = _format_entry_list(
        encoder, constrained_scale.find_dependent_entries(layout, solution.undetermined_mask[0])
    )
    nonregular_entries = _format_entry_list(
        encoder, constrained_scale.find_dependent_entries(layout, solution.nonregular_mask[0])
    )
    undetermined_note = (
        f" The data do not determine {undetermined_entries}." if undetermined_entries else ""
    )
    if status is Status.CONVERGED:
        return (
            f"Converged in {steps_text}, on a kink in {nonregular_entries}. A kink has no standard "
            "error: use a profile or bootstrap interval."
        )
    if status is Status.BOUNDARY and nonregular_entries and not divergent_entries:
        return (
            f"The likelihood is highest where {nonregular_entries} meets the edge of the region in "
            "which it is finite, so there is no standard error there. If that edge is a fixed "
            "limit, declare it with positive, unit or interval."
        )
    if status is Status.BOUNDARY:
        behaviour = "grows without limit" if np.isinf(solution.loss[0]) else "is highest"
        divergence_clause = f", with {divergent_entries}" if divergent_entries else ""
        interval_hint = _ONE_SIDED_LIMIT_HINT if np.isfinite(solution.loss[0]) else ""
        cause = f"The likelihood {behaviour} at the edge of the range{divergence_clause}."
        remedy = " Use more varied data or a simpler model, or hold the parameter with fixed=."
        return f"{cause}{undetermined_note}{'' if is_batch else remedy + interval_hint}"
    if status is Status.SEPARATED:
        is_canonical = any(predictor.has_canonical_link for predictor in encoder.model.predictors)
        divergence_clause = f", as {divergent_entries}" if divergent_entries else ""
        firth_hint = "penalty=jaxml.firth() or " if is_canonical else ""
        remedy = (
            f" Use {firth_hint}penalty=jaxml.l2(...), or drop or merge the columns that separate "
            "them."
        )
        return (
            f"There is no finite maximum: some rows can be predicted perfectly{divergence_clause}."
            f"{undetermined_note}{'' if is_batch else remedy}"
        )
    return (
        f"The maximum is not unique: {undetermined_entries} can change without changing the "
        "likelihood. Drop a redundant column or parameter, or hold one with fixed=."
    )


def _describe_maximum_count(maximum_count: int) -> str:
    """Describe the distinct maxima from several starts. The count is 0 if there was one start."""
    if maximum_count == 0:
        return ""
    if maximum_count == 1:
        return " The starts found no other maximum."
    return f" It is the highest of {maximum_count} distinct maxima that the starts found."


def _explain_custom_optimiser_failure(
    report: OptimiserReport, solution: Solution, member_index: int
) -> str:
    """Explain `NOT_CONVERGED` under `optimizer=`. `solution` holds only that member."""
    steps_text = _format_step_count(solution.step_count[0])
    whitening_hint = _WHITENING_HINT if report.is_ill_conditioned[member_index] else ""
    if solution.has_diverged[0]:
        return (
            f"The optimiser diverged after {steps_text}; params is the last point with a finite "
            f"log-likelihood. Lower the learning rate.{whitening_hint}"
        )
    if report.has_loss_increased[member_index]:
        return (
            f"After {steps_text} the log-likelihood is lower than at the start; params is the last "
            f"iterate. Lower the learning rate.{whitening_hint}"
        )
    if report.is_network[member_index]:
        return (
            f"Stopped after {steps_text} at no strict maximum, as is usual for a network; params "
            "is the last iterate, and has no standard errors."
        )
    return (
        f"No maximum was confirmed in {steps_text}; params is the last iterate. Raise max_steps, "
        f"change the learning rate, or use the default optimiser.{whitening_hint}"
    )


def _explain_default_solver_failure(solution: Solution) -> str:
    """Explain `NOT_CONVERGED` for the only member of `solution`."""
    steps_text = _format_step_count(solution.step_count[0])
    if solution.loss[0] < -1e20:
        remedy = "The log-likelihood grows without limit: check that it is not the negative one."
    elif not solution.covariance_factor.shape[-1]:
        remedy = "With this many parameters the cause is not diagnosed; try penalty=jaxml.l2(...)."
    else:
        remedy = (
            "Try another init or more max_steps. In a likelihood of your own, constrain parameters "
            "to their ranges, and prefer stable forms such as log_sigmoid and logaddexp."
        )
    return f"No maximum was confirmed in {steps_text}; params is the last iterate. {remedy}"


def _format_step_count(step_count: int) -> str:
    return "1 step" if step_count == 1 else f"{step_count:,} steps"


def _format_member_list(member_labels: Sequence[object], member_indices: IntArray) -> str:
    names = [str(member_labels[index]) for index in member_indices[:_MAX_LISTED_NAME_COUNT]]
    return _format_name_list(names, len(member_indices))


def _format_entry_list(encoder: DataEncoder, entry_mask: Array, values: Array | None = None) -> str:
    """List the labels of the entries in `entry_mask`, as "label = value" if there are `values`."""
    parameter_indices = np.flatnonzero(entry_mask)
    names = encoder.get_parameter_labels(parameter_indices[:_MAX_LISTED_NAME_COUNT])
    if values is not None:
        names = [
            f"{name} = {values[index]:g}"
            for name, index in zip(names, parameter_indices, strict=False)
        ]
    return _format_name_list(names, len(parameter_indices))


def _format_name_list(names: Sequence[str], total_count: int) -> str:
    """Join `names`, which are the first of `total_count`, and say how many are omitted."""
    text = ", ".join(names)
    omitted_count = total_count - len(names)
    return f"{text} and {omitted_count:,} more" if omitted_count else text
