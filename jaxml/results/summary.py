"""The printed summary of a `Fit`, as text or HTML."""

import textwrap
from html import escape

import numpy as np

from jaxml.data.columns import Kind
from jaxml.inference import constrained_scale
from jaxml.parameters.constraints import SimplexWithZeros
from jaxml.results import messages, tables
from jaxml.results.estimates import Estimates
from jaxml.results.observations import count_events, is_censored
from jaxml.runtime.arrays import Array
from jaxml.runtime.display import TableRow, format_html_table, format_number, format_text_table

_QUANTILE_LEVELS = (0, 0.25, 0.5, 0.75, 1)
_MAX_TABLE_ROW_COUNT = 50
_TRUNCATED_TABLE_ROW_COUNT = 10
"""The rows shown of a table above the maximum: few enough that the status message stays visible."""


def format_text_summary(fit: Estimates) -> str:
    header = "\n".join(f"{title + ':':<11} {value}" for title, value in _build_header(fit))
    message = "\n".join(textwrap.fill(line, 100) for line in fit.message.splitlines())
    return f"{header}\n\n{format_text_table(_build_parameter_table(fit))}\n\n{message}"


def format_html_summary(fit: Estimates) -> str:
    titles, *rows = _build_parameter_table(fit)
    header = format_html_table(_build_header(fit))
    paragraphs = "".join(f"<p>{escape(line)}</p>" for line in fit.message.splitlines())
    return f"{header}{format_html_table(rows, titles)}{paragraphs}"


def _build_header(fit: Estimates) -> list[tuple[str, str]]:
    """Return the (title, value) pairs above the parameter table."""
    lines = fit._get_summary_header()
    model = fit.model
    spec = fit._state.spec
    response_kind = model.columns[model.response].kind if model.columns else None
    if response_kind is Kind.BINARY:
        lines.append(("Event", "1" if fit.classes is None else str(fit.classes[1])))
    elif fit.classes is not None and model.has_cut_points:
        lines.append(("Order", " < ".join(map(str, fit.classes))))
    elif fit.classes is not None and model.predictors:
        lines.append(("Reference", str(fit.classes[0])))
    penalty = "one for each strength" if fit._state.partitions[0].penalty else spec.penalty
    for title, term in ("Penalty", penalty), ("Prior", spec.prior):
        if term is not None:
            lines.append((title, getattr(term, "__name__", str(term))))
    if not np.isnan(fit._state.nobs).all():
        rows_text = f"{np.nansum(fit._state.nobs):,.12g} used"
        if fit._is_batched:
            member_count = len(fit._state.nobs)
            rows_text += f" in {member_count:,} fits" if member_count > 1 else " in 1 fit"
        if fit._encoder.dropped_row_count:
            rows_text += f", {fit._encoder.dropped_row_count:,} dropped"
        lines.append(("Rows", rows_text))
    if not fit._is_batched and is_censored(model):
        lines.append(("Events", _format_event_counts(fit)))
    if not fit._is_batched:
        lines.append(("Loglik", _format_log_likelihood(fit)))
    return [
        *lines,
        ("Errors", tables.describe_standard_errors(fit)),
        ("Status", _format_status_counts(fit)),
    ]


def _format_log_likelihood(fit: Estimates) -> str:
    text = f"{fit.loglik:.8g}"
    if fit._sampling_design.has_sampling_weights:
        text += " (weighted)"
    for name, criterion in ("AIC", fit.aic), ("BIC", fit.bic):
        if np.isfinite(criterion):
            text += f"   {name} {criterion:.8g}"
    return text


def _format_status_counts(fit: Estimates) -> str:
    return messages.format_status_counts(fit.status) if fit._is_batched else str(fit.status)


def _format_event_counts(fit: Estimates) -> str:
    """Format the numbers of observed and censored rows, which are weighted as in `nobs`."""
    has_sampling_weights = fit._sampling_design.has_sampling_weights
    exact_count, censored_count, interval_count = count_events(fit._state, has_sampling_weights)[0]
    detail = f" ({interval_count:,.12g} in an interval)" if interval_count else ""
    return f"{exact_count:,.12g} observed, {censored_count:,.12g} censored{detail}"


def _build_parameter_table(fit: Estimates) -> list[TableRow]:
    """Return a row of titles, followed by a row for each parameter entry that is shown."""
    entry_count = fit._encoder.layout.constrained_size
    shown_count = entry_count if entry_count <= _MAX_TABLE_ROW_COUNT else _TRUNCATED_TABLE_ROW_COUNT
    if fit._is_batched:
        titles, columns = _format_quantile_columns(fit, shown_count)
    else:
        titles, columns = _format_estimate_columns(fit, shown_count)
    labels = fit._encoder.get_parameter_labels(range(shown_count))
    rows = list(map(list, zip(labels, *columns, strict=True)))
    if entry_count > shown_count:
        rows.append([f"and {entry_count - shown_count:,} more: see table()", *[""] * len(titles)])
    return [["", *titles], *rows]


def _format_estimate_columns(fit: Estimates, entry_count: int) -> tuple[TableRow, list[TableRow]]:
    """Return the titles and the columns for the first `entry_count` entries of a single fit."""
    if tables.is_covariance_deferred(fit):
        estimates = fit._flat_params[0, :entry_count]
        return ["estimate"], [[format_number(value, 6) for value in estimates]]
    values = {
        name: column[0]
        for name, column in tables.compute_table_columns(fit, 0.95, entry_count).items()
    }
    titles = {
        "estimate": "estimate",
        "se": "se",
        "z": "z",
        "p": "p",
        "low": "2.5%",
        "high": "97.5%",
    }
    shown_names = [
        name for name in titles if name == "estimate" or not np.isnan(values[name]).all()
    ]
    columns = {
        name: [format_number(value, 3 if name in ("z", "p") else 6) for value in values[name]]
        for name in shown_names
    }
    for parameter_index in np.flatnonzero(_find_fixed_entries(fit)[:entry_count]):
        for name in shown_names[1:]:
            columns[name][parameter_index] = "fixed" if name == "se" else "-"
    return [titles[name] for name in shown_names], list(columns.values())


def _find_fixed_entries(fit: Estimates) -> Array:
    """Return the mask of the entries of the flat vector that are fixed."""
    layout = fit._encoder.layout
    entry_mask = constrained_scale.find_dependent_entries(layout, fit._state.fixed_mask)
    for slot in layout.slots.values():
        if isinstance(slot.constraint, SimplexWithZeros):
            entry_mask[slot.constrained_slice] = slot.constraint.flat_zero_mask
    return entry_mask


def _format_quantile_columns(fit: Estimates, entry_count: int) -> tuple[TableRow, list[TableRow]]:
    """Return the titles and the columns of a batch: quantiles of each entry's finite estimates.

    A member that is at a limit in one entry still has estimates of the others. The column "finite"
    counts the members that each row describes, if that is not all of them.
    """
    values = fit._flat_params[fit._state.has_maximum_mask, :entry_count]
    samples = [column[np.isfinite(column)] for column in values.T]
    quantiles = np.array(
        [np.quantile(sample if len(sample) else np.nan, _QUANTILE_LEVELS) for sample in samples]
    )
    titles = ["min", "25%", "median", "75%", "max"]
    columns: list[TableRow] = [list(map(format_number, column)) for column in quantiles.T]
    if all(len(sample) == len(fit._flat_params) for sample in samples):
        return titles, columns
    return [*titles, "finite"], [*columns, [f"{len(sample):,}" for sample in samples]]
