"""The results that are computed from a fit's rows before saving, because the file has no rows."""

__lazy_modules__ = ["scipy.optimize"]

from collections.abc import Sequence

import numpy as np
import scipy.optimize

from jaxml.diagnosis import cone
from jaxml.inference import identification, separation
from jaxml.inference.fit_state import FitState
from jaxml.inference.row_summary import RowSummary
from jaxml.models.model import Model
from jaxml.parameters.layout import Layout
from jaxml.results.fit import Fit
from jaxml.results.invalid_start import explain_invalid_start
from jaxml.results.observations import count_events, is_censored
from jaxml.results.ratios import select_log_ratios
from jaxml.runtime.arrays import Array
from jaxml.status import Status
from jaxml.storage.records import Record, get_array, get_value

_MAX_EXPLAINED_MEMBER_COUNT = 20
"""The cause of invalid data is found one member at a time, and a batch may have a million."""

_CONE_TOLERANCE = 1e-8


def summarise_rows(fit: Fit) -> RowSummary:
    state = fit._state
    if state.row_summary is not None:
        return state.row_summary
    status = state.solution.status
    invalid_indices = np.flatnonzero(status == Status.INVALID_DATA)[:_MAX_EXPLAINED_MEMBER_COUNT]
    has_sampling_weights = fit._sampling_design.has_sampling_weights
    second_maximisers = {}
    cone_edges = {}
    if maximisers := identification.build_maximiser_set(state):
        second_maximisers = {
            index: (maximisers.second_position[index], maximisers.second_null_basis[index])
            for index in np.flatnonzero(status == Status.NOT_IDENTIFIED).tolist()
        }
        cone_edges = _compute_cone_edges(state, maximisers.null_basis)
    return RowSummary(
        parameter_counts=separation.count_identified_parameters(state),
        limit_violation_mask=state.limit_violation_mask.T,
        event_counts=count_events(state, has_sampling_weights) if is_censored(fit.model) else None,
        log_ratio_mask=_find_log_ratios(fit),
        invalid_data_causes={
            index: explain_invalid_start(state, fit._get_member_encoder(index), index)
            for index in invalid_indices.tolist()
        },
        second_maximisers=second_maximisers,
        cone_edges=cone_edges,
    )


def encode_row_summary(summary: RowSummary, model: Model, layout: Layout) -> Record:
    limits = model.description.regularity_limits
    second_maximisers = summary.second_maximisers.values()
    positions = [position for position, _ in second_maximisers]
    return {
        "parameter_count": summary.parameter_counts,
        "regularity_limits": [
            {"parameter": limit.parameter, "violated": mask}
            for limit, mask in zip(limits, summary.limit_violation_mask.T, strict=True)
        ],
        "event_counts": summary.event_counts,
        "log_ratios": summary.log_ratio_mask,
        "invalid_data": [
            {"member": index, "cause": cause}
            for index, cause in summary.invalid_data_causes.items()
        ],
        "second_maximisers": {
            "members": np.array(list(summary.second_maximisers), int),
            "position": np.reshape(positions, (len(positions), layout.size)),
            "null_basis": _stack_matrices(
                [basis[:, basis.any(0)] for _, basis in second_maximisers], layout.size
            ),
        },
        "cones": {
            "members": np.array(list(summary.cone_edges), int),
            "edges": _stack_matrices(list(summary.cone_edges.values())),
        },
    }


def decode_row_summary(record: Record, model: Model, layout: Layout, status: Array) -> RowSummary:
    member_count = len(status)
    masks_by_parameter = {
        limit["parameter"]: get_array(limit, "violated", "b", member_count)
        for limit in record["regularity_limits"]
    }
    limits = model.description.regularity_limits
    violation_mask = np.zeros((member_count, len(limits)), bool)
    for index, limit in enumerate(limits):
        violation_mask[:, index] = masks_by_parameter.get(limit.parameter, False)
    maximisers = record["second_maximisers"]
    maximiser_indices = get_array(maximisers, "members", "i", None).tolist()
    if maximiser_indices != np.flatnonzero(status == Status.NOT_IDENTIFIED).tolist():
        raise ValueError("second_maximisers must list the members that are NOT_IDENTIFIED")
    shape = len(maximiser_indices), layout.size
    positions = get_array(maximisers, "position", "f", *shape)
    null_bases = get_array(maximisers, "null_basis", "f", *shape, range(layout.size + 1))
    cone_indices = get_array(record["cones"], "members", "i", None).tolist()
    size_range = range(2 * layout.size + 2)
    edges = get_array(record["cones"], "edges", "f", len(cone_indices), size_range, size_range)
    event_counts = None
    if is_censored(model):
        event_counts = get_array(record, "event_counts", "f", member_count, 3)
    log_ratio_mask = None
    if record["log_ratios"] is not None:
        log_ratio_mask = get_array(record, "log_ratios", "b", layout.constrained_size)
    return RowSummary(
        parameter_counts=get_array(record, "parameter_count", "i", member_count),
        limit_violation_mask=violation_mask,
        event_counts=event_counts,
        log_ratio_mask=log_ratio_mask,
        invalid_data_causes={
            get_value(entry, "member", int): get_value(entry, "cause", str)
            for entry in record["invalid_data"]
        },
        second_maximisers=dict(
            zip(maximiser_indices, zip(positions, null_bases, strict=True), strict=True)
        ),
        cone_edges=dict(zip(cone_indices, edges, strict=True)),
    )


def _find_log_ratios(fit: Fit) -> Array | None:
    """Return the entries of `table(exp=True)` for a user's model, which are found from the rows."""
    if fit.model.is_builtin or not fit.model.has_independent_rows:
        return None
    try:
        return select_log_ratios(fit)
    except ValueError:
        return None


def _compute_cone_edges(state: FitState, null_basis: Array) -> dict[int, Array]:
    """Return the edges of each divergent member's cone, unless they would be a set of rows."""
    layout = state.spec.layout
    predictors = state.spec.model.predictors
    coefficient_mask = layout.build_predictor_mask(predictors)
    linear_mask = coefficient_mask | layout.build_first_cut_mask(predictors)
    divergent_mask = np.isin(state.solution.status, (Status.SEPARATED, Status.BOUNDARY))
    divergent_mask &= null_basis[:, linear_mask].any((1, 2))
    edges_by_member = {}
    for index in np.flatnonzero(divergent_mask).tolist():
        basis = null_basis[index][:, null_basis[index].any(0)]
        with np.errstate(all="ignore"):
            rays = separation.compute_separation_rays(state, index, basis)
        rays = rays[rays.any(1)]
        edges = _find_simplicial_edges(rays)
        # If every direction is null, a ray is a whole row. With few rows, each may be an edge.
        has_whole_rows = basis.shape[1] >= np.count_nonzero(linear_mask) > 1
        if edges is not None and not (has_whole_rows and len(edges) == len(rays) > 0):
            edges_by_member[index] = edges
    return edges_by_member


def _find_simplicial_edges(rays: Array) -> Array | None:
    """Return linearly independent unit vectors that generate the cone of `rays`, if any do."""
    if not len(rays):
        return rays
    scales, singular_values, axes = cone.compute_scaled_span(rays)
    points = rays / scales @ axes.T / singular_values
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    # The residual of this problem has a positive product with every point, if any vector has.
    system = np.vstack([points.T, np.ones(len(points))])
    weights, _ = scipy.optimize.nnls(system, np.eye(len(system))[-1])
    products = points @ (weights @ points)
    if not (products > 0).all():
        return None
    # In that cross-section the cone is a polytope, and its point of greatest norm is a vertex.
    residuals = points / products[:, None]
    edge_indices = []
    for _ in axes:
        norms = np.linalg.norm(residuals, axis=1)
        edge_indices.append(norms.argmax())
        direction = residuals[edge_indices[-1]] / norms.max()
        residuals = residuals - np.outer(residuals @ direction, direction)
    coefficients = np.linalg.lstsq(points[edge_indices].T, points.T)[0]
    if coefficients.min() < -_CONE_TOLERANCE:
        return None
    edges = rays[edge_indices]
    return edges / np.linalg.norm(edges, axis=1, keepdims=True)


def _stack_matrices(matrices: Sequence[Array], min_row_count: int = 0) -> Array:
    """Stack matrices of different shapes, padded with zeros."""
    shape = np.max([(min_row_count, 0), *(matrix.shape for matrix in matrices)], axis=0)
    stacked = np.zeros((len(matrices), *shape))
    for target, matrix in zip(stacked, matrices, strict=True):
        target[: len(matrix), : matrix.shape[1]] = matrix
    return stacked
