"""A `Fit`'s confidence intervals, profile curves, bootstrap and robust standard errors."""

__lazy_modules__ = ["jaxml.inference", "jaxml.inference.bootstrap"]

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np

from jaxml.data import checks
from jaxml.data.columns import encode_row_labels
from jaxml.data.containers import get_columns, is_frame
from jaxml.inference import constrained_scale, delta, function_profile, large_covariance, profile
from jaxml.inference.bootstrap import compute_percentile_limits, fit_bootstrap_replicates
from jaxml.inference.fit_state import merge_partition_results
from jaxml.inference.robust import SamplingDesign, compute_sandwich_factor
from jaxml.parameters.layout import Slot
from jaxml.problems.builders import summarise_weights
from jaxml.results import tables
from jaxml.results.encoder import DataEncoder
from jaxml.results.estimates import Estimates, check_single_fit
from jaxml.runtime.arrays import Array, FloatArray, IntArray
from jaxml.status import warn_about_fit

IntervalsByName = dict[str, tuple[Any, Any]]
IntervalMethod = Literal["wald", "profile", "bootstrap"]

_MAX_CLUSTERING_COUNT = 8
"""The limit for multiway clustering. The sandwich has a term for every subset of clusterings."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Bootstrap:
    """The refits of `Fit.bootstrap`. An entry that a replicate could not estimate is NaN.

    Attributes:
        status: The `Status` of each replicate, as integers of shape (replicates,).
        _flat_estimates: The estimates, shaped (replicates, entries), in the order of `Fit.labels`.
        _encoder: The parameter names and labels of the fit.
        _maximiser_positions: Two unconstrained positions for each replicate, shaped
            (replicates, 2, coordinates). They differ if its maximiser is not unique.
    """

    _flat_estimates: FloatArray
    status: IntArray
    _encoder: DataEncoder
    _maximiser_positions: FloatArray | None = None

    @property
    def estimates(self) -> dict[str, FloatArray]:
        """The estimates in the structure of `Fit.params`, with a leading replicate axis."""
        return self._encoder.unflatten_params(self._flat_estimates)

    @property
    def se(self) -> dict[str, Any]:
        """The standard deviations of `estimates`, ignoring NaN; inf if a replicate is infinite."""
        with np.errstate(invalid="ignore"):
            estimates = np.ma.masked_where(np.isnan(self._flat_estimates), self._flat_estimates)
            standard_deviations = estimates.std(0, ddof=1)
        infinite_mask = np.isinf(self._flat_estimates).any(0)
        return self._encoder.unflatten_params(
            np.where(infinite_mask, np.inf, standard_deviations.filled(np.nan))
        )

    def confint(
        self, level: float = 0.95, names: Iterable[str] | str | None = None
    ) -> IntervalsByName:
        """Compute percentile intervals, ignoring NaN estimates.

        Args:
            level: Confidence level, strictly between 0 and 1.
            names: Names of parameters, or labels of single entries. The default is all parameters.

        Returns:
            `(low, high)` for each of `names`, or without `names` in the structure of `Fit.params`.

        Raises:
            ValueError: If `level` or a name is invalid.
        """
        low, high = compute_percentile_limits(
            self._flat_estimates, checks.check_confidence_level(level)
        )
        return _unflatten_limits(self._encoder, names, low, high)

    def __repr__(self) -> str:
        return f"<Bootstrap of {self._encoder.model.name}: {len(self.status):,} replicates>"


def compute_confidence_intervals(
    fit: Estimates,
    level: float,
    method: str,
    names: Iterable[str] | str | None,
    options: dict[str, Any],
) -> IntervalsByName:
    """Implement `Fit.confint`."""
    indices_by_name = fit._encoder.resolve_parameter_names(names)
    names = None if names is None else list(indices_by_name)
    check_interval_method(method, options)
    if method == "bootstrap":
        return run_bootstrap(fit, **options).confint(level, names)
    if method == "wald":
        standard_errors = _compute_standard_errors(fit, None if names is None else indices_by_name)
        limits = constrained_scale.compute_wald_limits(
            fit._encoder.layout, fit._flat_params, standard_errors, level
        )
    else:
        parameter_indices = np.concatenate(list(indices_by_name.values()), axis=None)
        limits = _compute_profile_limits(fit, parameter_indices, level)
    return _unflatten_limits(fit._encoder, names, *map(fit._squeeze_member_axis, limits))


def compute_entry_profile(fit: Estimates, name: str, values: Any) -> tuple[Array, Array]:
    """Implement `Fit.profile`."""
    check_single_fit(fit, "a profile curve")
    if fit._sampling_design.has_sampling_weights:
        raise ValueError("with sampling weights there is no likelihood to profile; use a bootstrap")
    parameter_indices = fit._encoder.resolve_parameter_names(name)[name]
    if parameter_indices.size != 1:
        example_label = fit.labels[parameter_indices.flat[0]]
        raise ValueError(f"name one entry of {name}, such as {example_label!r}")
    slot, coordinate = _locate_entry(fit, int(parameter_indices.flat[0]))
    if _has_coupled_entries(slot):
        raise ValueError(
            f"the entries of {slot.name} constrain each other, so none has a profile curve; "
            'confint(method="profile") gives their intervals'
        )
    if fit._state.fixed_mask[coordinate]:
        raise ValueError(f"{name} is fixed, so it has no profile")
    constraint = slot.get_entry_constraint(int(parameter_indices.flat[0]))
    with np.errstate(all="ignore"):
        unconstrained = (
            _build_profile_grid(fit, coordinate)
            if values is None
            else constraint.to_unconstrained(np.asarray(values, float))
        )
        if not np.isfinite(unconstrained).all():
            raise ValueError(f"{name} has no profile there: values must be {constraint}")
        constrained = constraint.to_constrained(unconstrained)
        return constrained, profile.compute_profile_curve(fit._state, coordinate, unconstrained)


def run_bootstrap(
    fit: Estimates, reps: int = 1999, kind: str = "rows", seed: int = 0, cluster: Any = None
) -> Bootstrap:
    """Implement `Fit.bootstrap`."""
    check_single_fit(fit, "a bootstrap")
    sampling = fit._sampling_design if cluster is None else _build_sampling_design(fit, cluster)
    flat_estimates, status, maximiser_positions = fit_bootstrap_replicates(
        fit._state, fit._refit_replicates, kind, reps, seed, sampling
    )
    estimated_mask = ~np.isnan(fit._flat_params[0])
    if failure_count := np.count_nonzero(np.isnan(flat_estimates[:, estimated_mask]).any(1)):
        warn_about_fit(
            f"{failure_count:,} of {reps:,} replicates lack some estimate, and are left out of it"
        )
    return Bootstrap(flat_estimates, status, fit._encoder, maximiser_positions)


def build_robust_fit[AnyFit: Estimates](fit: AnyFit, cluster: Any) -> AnyFit:
    """Implement `Fit.robust`."""
    sampling = fit._resolve_sampling_design(_build_sampling_design(fit, cluster))
    return dataclasses.replace(
        fit,
        _robust_covariance_factor=compute_sandwich_factor(fit._state, sampling),
        _sampling_design=sampling,
    )


def apply_sampling_weights[AnyFit: Estimates](fit: AnyFit) -> AnyFit:
    """Return `fit` with its weights read as sampling weights, not as frequencies.

    `nobs` then counts the rows of non-zero weight, and the standard errors are the sandwich's.
    """
    state = fit._state
    row_counts = [
        np.broadcast_to(
            summarise_weights(partition.dataset)[1],
            len(partition.member_indices),
        )
        for partition in state.partitions
    ]
    state = dataclasses.replace(
        state, nobs=merge_partition_results(state.partitions, row_counts).astype(float)
    )
    fit = dataclasses.replace(
        fit, _state=state, _sampling_design=SamplingDesign(has_sampling_weights=True)
    )
    if state.is_shrunk or not state.covariance_factor.shape[-1]:
        return fit
    return build_robust_fit(fit, None)


def check_interval_method(method: str, options: dict[str, Any]) -> None:
    """Raise if `method` is unknown, or if it is not "bootstrap" and there are `options`."""
    if method not in ("wald", "profile", "bootstrap"):
        raise ValueError(f'method must be "wald", "profile" or "bootstrap"; not {method!r}')
    if options and method != "bootstrap":
        raise TypeError(f"{next(iter(options))!r} is not an option of a {method} interval")


def check_not_robust(fit: Estimates) -> None:
    """Raise a `ValueError` if `fit` has robust standard errors, which a profile would ignore."""
    if fit._robust_covariance_factor is not None:
        raise ValueError(
            "a profile interval cannot account for robust standard errors or sampling weights; "
            'use method="wald" or "bootstrap"'
        )


def build_linearised_quantity(
    fit: Estimates, function: Callable[[Any], Any]
) -> delta.DeltaMethodQuantity:
    """Apply the delta method to `function`, whose argument has the structure of `fit.params`."""
    return delta.DeltaMethodQuantity(
        lambda flat_params: function(fit._encoder.unflatten_params(flat_params)),
        fit._state,
        fit._inference_solution.covariance_factor,
    )


def _unflatten_limits(
    encoder: DataEncoder, names: Iterable[str] | str | None, low: Array, high: Array
) -> IntervalsByName:
    """Return `(low, high)` for each of `names`, or if it is None in the structure of `params`."""
    limits = {
        name: (low[..., indices][()], high[..., indices][()])
        for name, indices in encoder.resolve_parameter_names(names).items()
    }
    return encoder.model.structure.build_tree(limits) if names is None else limits


def _compute_standard_errors(fit: Estimates, indices_by_name: dict[str, Array] | None) -> Array:
    """Return the standard errors, with shape (members, entries).

    If the Hessian is too large to form, only the entries in `indices_by_name` are computed, and
    the others are NaN.
    """
    if not tables.is_covariance_too_large(fit):
        return fit._flat_se
    state = fit._state
    standard_errors = np.full_like(fit._flat_params, np.nan)
    if fit._sampling_design.has_sampling_weights:
        raise ValueError(
            "with sampling weights, standard errors need the whole Hessian, which is formed for at "
            f"most {large_covariance.MAX_HESSIAN_PARAMETER_COUNT:,} parameters; use "
            'method="bootstrap"'
        )
    if not indices_by_name:
        state.check_has_hessian("an interval for every entry")
    parameter_indices = np.unique(np.concatenate(list((indices_by_name or {}).values()), axis=None))
    for partition, problem in state.iter_problems():
        regular_mask = state.has_maximum_mask & ~state.nonregular_mask
        for index_in_partition in np.flatnonzero(regular_mask[partition.member_indices]).tolist():
            member_index = partition.member_indices[index_in_partition]
            position = state.solution.position[member_index]
            standard_errors[member_index, parameter_indices] = (
                large_covariance.compute_se_by_conjugate_gradient(
                    problem, index_in_partition, position, state.fixed_mask, parameter_indices
                )
            )
    return standard_errors


def _locate_entry(fit: Estimates, parameter_index: int) -> tuple[Slot, int]:
    """Return the slot of an entry of the flat vector, and the entry's unconstrained coordinate.

    If the slot's constraint is not elementwise, the coordinate is the slot's first.
    """
    slots = fit._encoder.layout.slots.values()
    slot = next(slot for slot in slots if parameter_index < slot.constrained_slice.stop)
    offset = parameter_index - slot.constrained_offset if slot.constraint.is_elementwise else 0
    return slot, slot.unconstrained_offset + offset


def _has_coupled_entries(slot: Slot) -> bool:
    """Return whether each entry of `slot` depends on several unconstrained coordinates."""
    is_pair_with_one_coordinate = slot.shape == (2,) and slot.unconstrained_shape == (1,)
    return not slot.constraint.is_elementwise and not is_pair_with_one_coordinate


def _compute_profile_limits(
    fit: Estimates, parameter_indices: Array, level: float
) -> tuple[Array, Array]:
    """Return `(low, high)`, each shaped (members, entries) and NaN outside `parameter_indices`."""
    check_not_robust(fit)
    limits = np.full((2, *fit._flat_params.shape), np.nan)
    z = constrained_scale.compute_critical_z(level)
    coupled_mask = np.array(
        [_has_coupled_entries(_locate_entry(fit, index)[0]) for index in parameter_indices]
    )
    for selected_indices, compute_limits in (
        (parameter_indices[~coupled_mask], _profile_single_coordinates),
        (parameter_indices[coupled_mask], _profile_coupled_entries),
    ):
        if len(selected_indices):
            limits[..., selected_indices] = compute_limits(fit, selected_indices, z)
    expected_nan_mask = coupled_mask & np.isnan(fit._flat_params[:, parameter_indices])
    failed_mask = np.isnan(limits[..., parameter_indices]) & ~expected_nan_mask
    if failed_mask[:, fit._state.has_maximum_mask & np.isfinite(fit._state.loglik)].any():
        warn_about_fit("some profile limits are NaN: a refit failed, or found a higher maximum")
    return limits[0], limits[1]


def _profile_single_coordinates(fit: Estimates, parameter_indices: Array, z: float) -> Array:
    """Return the limits of entries that depend on one coordinate, shaped (2, members, entries)."""
    slots, coordinates = zip(
        *(_locate_entry(fit, index) for index in parameter_indices), strict=True
    )
    unconstrained_limits = profile.compute_profile_limits(fit._state, np.array(coordinates), z)
    limits = []
    for parameter_index, slot, coordinate_limits in zip(
        parameter_indices, slots, unconstrained_limits.transpose(1, 2, 0), strict=True
    ):
        if slot.constraint.is_elementwise:
            constraint = slot.get_entry_constraint(parameter_index)
            limits.append(constraint.to_constrained(coordinate_limits))
        else:
            pair = slot.constraint.to_constrained(np.clip(coordinate_limits, -1e3, 1e3)[..., None])
            limits.append(np.sort(pair[..., parameter_index - slot.constrained_offset], axis=0))
    return np.stack(limits, axis=-1)


def _profile_coupled_entries(fit: Estimates, parameter_indices: Array, z: float) -> Array:
    """Profile each entry as a function of the parameters. The shape is (2, members, entries)."""
    fit._state.check_supports_inference("a profile")
    fit._state.check_not_restricted("a profile")
    with fit._state.spec.placement.use_local_device():
        quantity = delta.DeltaMethodQuantity(
            lambda flat_params: flat_params[parameter_indices],
            fit._state,
            fit._inference_solution.covariance_factor,
        )
        limits = function_profile.compute_quantity_profile_limits(fit._state, quantity, z)
        limits = limits.reshape(2, -1, len(parameter_indices))
    # An entry that is fixed at 0 reaches JAX as a tiny non-zero number, so restore its exact value.
    return np.where(
        fit._flat_se[:, parameter_indices] == 0, fit._flat_params[:, parameter_indices], limits
    )


def _build_profile_grid(fit: Estimates, coordinate: int) -> Array:
    """Return unconstrained values between the profile limits at z = 3.

    On a side whose limit is infinite, the grid extends well into the flat part of the profile.
    """
    low, high = profile.compute_profile_limits(fit._state, np.array([coordinate]), 3.0)[0, 0]
    estimate = fit._state.solution.position[0, coordinate]
    half_width = min(np.abs([low - estimate, high - estimate]))
    if fit._encoder.layout.link_scale_mask[coordinate]:
        half_width = min(half_width, 3)
    grid_start = high - 2 * half_width if np.isinf(low) else low
    grid_stop = low + 2 * half_width if np.isinf(high) else high
    return np.linspace(grid_start, grid_stop, 41)


def _build_sampling_design(fit: Estimates, cluster: Any) -> SamplingDesign:
    clusterings = [] if cluster is None else _split_clusterings(fit, cluster)
    if len(clusterings) > _MAX_CLUSTERING_COUNT:
        raise ValueError(
            f"cluster gives {len(clusterings):,} ways of clustering; the most is "
            f"{_MAX_CLUSTERING_COUNT}"
        )
    cluster_codes = tuple(_encode_cluster_labels(fit, clustering) for clustering in clusterings)
    return SamplingDesign(cluster_codes, fit._sampling_design.has_sampling_weights)


def _split_clusterings(fit: Estimates, cluster: Any) -> list[Any]:
    """Split the user's `cluster=` into clusterings, each being row labels or a column name."""
    row_count = _count_rows(fit)
    member_count = len(fit._state.nobs)
    shape: tuple[int, ...] = getattr(cluster, "shape", ())
    if len(shape) == 2 and shape[0] >= row_count and shape != (member_count, row_count):
        if not is_frame(cluster):
            return list(cluster.T)
        return get_columns(cluster)
    if not isinstance(cluster, list | tuple) or not cluster:
        return [cluster]
    if all(isinstance(element, str) for element in cluster):
        return list(fit._encoder.get_key_names(cluster)) or [cluster]
    has_label_vectors = any(
        np.ndim(element) and np.shape(element)[-1] >= row_count
        for element in cluster[:_MAX_CLUSTERING_COUNT]
    )
    if not has_label_vectors:
        return [cluster]
    if not fit._is_grouped and len(cluster) == member_count > 1 and np.ndim(cluster[0]) == 1:
        raise ValueError(
            f"cluster is ambiguous: a list of {member_count} could hold one clustering for each "
            "member, or as many ways of clustering. For the first pass one 2-D array; for the "
            "second, a list of 2-D arrays"
        )
    return list(cluster)


def _count_rows(fit: Estimates) -> int:
    """Return the number of rows passed to the fit, or else the number of likelihood terms."""
    weights = fit._state.partitions[0].get_member_dataset(0).weights
    term_count = int(np.nan_to_num(fit._state.nobs[0])) if weights is None else len(weights)
    return fit._encoder.row_count or term_count


def _encode_cluster_labels(fit: Estimates, cluster: Any) -> Array:
    """Return integer codes for the user's rows, shaped (rows,) or for a batch (members, rows)."""
    cluster = fit._encoder.align_cluster_labels(cluster)
    row_count = _count_rows(fit)
    if fit._is_batched and np.shape(cluster) == (len(fit._state.nobs), row_count):
        _, codes = encode_row_labels("cluster", np.ravel(cluster), np.size(cluster))
        return codes.reshape(-1, row_count)
    labels, codes = encode_row_labels("cluster", cluster, row_count)
    if len(labels) < 2:
        raise ValueError("cluster must have two or more labels")
    return codes
