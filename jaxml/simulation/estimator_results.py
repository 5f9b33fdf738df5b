"""From what an estimator returns to the `Replicates` of each entry that has a true value."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxml.data.columns import convert_to_numeric
from jaxml.data.containers import get_column_names
from jaxml.inference import constrained_scale, label_switching
from jaxml.parameters.labelled_values import align_parameters
from jaxml.results.derived import Derived
from jaxml.results.fit import Fit
from jaxml.runtime.arrays import Array, Shape
from jaxml.simulation.measures import Replicates, ReplicatesByLabel

_ARRAY_NAMES = Replicates._fields[1:]


class EstimatorResult(NamedTuple):
    """One estimator's result for a chunk of replicates.

    Attributes:
        entries: The entries that the truth has a value for.
        names: Every name by which the truth could refer to a parameter or an entry.
    """

    entries: ReplicatesByLabel
    names: list[str]


def read_estimator_result(
    result: Any, truth: Mapping[str, Any], replicate_count: int, level: float
) -> EstimatorResult:
    """Convert a batch `Fit`, or a dict of estimates. `truth` has flat names."""
    if isinstance(result, Fit):
        return _read_fit(result, truth, replicate_count, level)
    if not isinstance(result, Mapping):
        raise TypeError(
            f"it returned a {type(result).__name__}, not a batch Fit or a dict of estimates by name"
        )
    entries: ReplicatesByLabel = {}
    names: list[str] = []
    for name, value in flatten_mapping(result):
        arrays = _read_arrays(name, value, replicate_count, level)
        shape = arrays["estimate"].shape[1:]
        column_names = get_column_names(value["estimate"] if isinstance(value, Mapping) else value)
        labels = _list_entry_labels(name, shape, column_names)
        indices_by_name = _index_labels(labels) | {name: np.arange(len(labels)).reshape(shape)}
        aligned_truth = align_parameters(truth, (), [column_names])
        true_values = _flatten_truth(aligned_truth, indices_by_name, len(labels))
        flat_arrays = {key: array.reshape(replicate_count, -1) for key, array in arrays.items()}
        entries |= split_entries(labels, true_values, flat_arrays)
        names += indices_by_name
    return EstimatorResult(entries, names)


def flatten_mapping(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested dicts under dotted names. A dict with an "estimate" is a leaf."""
    for name, value in values.items():
        if isinstance(value, Mapping) and "estimate" not in value:
            yield from flatten_mapping(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def split_entries(
    labels: list[str], true_values: Array, arrays: Mapping[str, Array]
) -> ReplicatesByLabel:
    """Return each column of the (replicates, entries) `arrays` whose true value is not NaN."""
    return {
        labels[index]: Replicates(
            float(true_values[index]),
            **{name: array[:, index].astype(float) for name, array in arrays.items()},
        )
        for index in np.flatnonzero(~np.isnan(true_values))
    }


def _read_fit(
    fit: Fit, truth: Mapping[str, Any], replicate_count: int, level: float
) -> EstimatorResult:
    state = fit._state
    encoder = fit._encoder
    if len(state.loglik) != replicate_count:
        raise ValueError(
            f"it returned {len(state.loglik)} fits for {replicate_count} replicates; return a "
            "batch with one member for each, as fit_batch does"
        )
    labels = fit.labels
    indices_by_name = _index_labels(labels) | encoder.get_parameter_indices()
    truth = align_parameters(truth, fit.model.predictors, encoder.column_names, fit.classes)
    true_values = _flatten_truth(truth, indices_by_name, len(labels))
    estimates = np.where(state.has_maximum_mask[:, None], fit._flat_params, np.nan)

    # Components are exchangeable only if their fixed values agree, so the reference has those.
    fixed_entry_mask = constrained_scale.find_dependent_entries(encoder.layout, state.fixed_mask)
    reference = np.where(fixed_entry_mask, np.fmax.reduce(estimates), true_values)
    relabelling = label_switching.match_components(
        state.spec, state.fixed_mask, estimates, reference
    )
    estimates = relabelling.apply_permutations(estimates)
    arrays = {"estimate": estimates}
    if not state.is_shrunk:
        se = fit._flat_se
        if relabelling.permutations:
            se = np.linalg.norm(
                relabelling.apply_permutations(fit._compute_covariance_factor()), axis=2
            )
        low, high = constrained_scale.compute_wald_limits(encoder.layout, estimates, se, level)
        arrays |= {"se": se, "low": low, "high": high}
    return EstimatorResult(split_entries(labels, true_values, arrays), list(indices_by_name))


def _read_arrays(name: str, value: Any, replicate_count: int, level: float) -> dict[str, Array]:
    """Return the arrays that `value` reports, under the names of the fields of `Replicates`."""
    if isinstance(value, Derived):
        value = dict(zip(_ARRAY_NAMES, (*value, *value.confint(level)), strict=True))
    elif not isinstance(value, Mapping):
        value = {"estimate": value}
    if not value.keys() <= set(_ARRAY_NAMES) or ("low" in value) != ("high" in value):
        raise ValueError(
            f'beside "estimate", {name!r} may have "se", and both "low" and "high"; not '
            f"{list(value)}"
        )
    arrays = {key: np.asarray(convert_to_numeric(name, value[key]), float) for key in value}
    shape = replicate_count, *arrays["estimate"].shape[1:]
    for key, array in arrays.items():
        if array.shape != shape:
            raise ValueError(
                f"the {key} of {name!r} has shape {array.shape}, but must have one value for each "
                f"of the {replicate_count} replicates along its first axis"
            )
    if np.any(arrays.get("se", 0) < 0) or np.any(arrays.get("low", 0) > arrays.get("high", 0)):
        raise ValueError(f'{name!r} has a negative "se", or a "low" above its "high"')
    if "se" in arrays and "low" not in arrays:
        margin = constrained_scale.compute_critical_z(level) * arrays["se"]
        with np.errstate(invalid="ignore"):
            arrays |= {"low": arrays["estimate"] - margin, "high": arrays["estimate"] + margin}
    return arrays


def _list_entry_labels(name: str, shape: Shape, column_names: Sequence[str] | None) -> list[str]:
    if column_names and len(shape) == 1:
        return [f"{name}[{column_name}]" for column_name in column_names]
    return [f"{name}{list(index)}" if index else name for index in np.ndindex(shape)]


def _index_labels(labels: list[str]) -> dict[str, Array]:
    return {label: np.array(index) for index, label in enumerate(labels)}


def _flatten_truth(
    truth: Mapping[str, Any], indices_by_name: Mapping[str, Array], entry_count: int
) -> Array:
    """Return the true value of each entry, or NaN if `truth` has none."""
    true_values = np.full(entry_count, np.nan)
    for name in filter(indices_by_name.__contains__, truth):
        values = convert_to_numeric(f"truth[{name!r}]", truth[name])
        indices = indices_by_name[name]
        if values.size != 1 and values.shape != indices.shape:
            raise ValueError(
                f"truth[{name!r}] has shape {values.shape}, but its estimate has {indices.shape}"
            )
        if not np.isfinite(values).all():
            raise ValueError(f"truth[{name!r}] must be finite, not {values}")
        true_values[indices.ravel()] = values.ravel()
    return true_values
