"""Rows whose fitted distribution is a point mass at 0.

Several parameters can each make a count 0 with probability 1, as the mean and the size of a
negative binomial can. The data then determine the distribution, but none of those parameters.
"""

from collections.abc import Sequence

import numpy as np

from jaxml.diagnosis import cone
from jaxml.inference import separation
from jaxml.inference.fit_state import FitState
from jaxml.models.model import Model
from jaxml.runtime.arrays import Array
from jaxml.status import Status

_CERTAINTY_TOLERANCE = 1e-6
"""The largest negative log-probability of a row that counts as probability 1."""


def find_certain_zeros(state: FitState, member_index: int, covariates: Sequence[Array]) -> Array:
    """Return the mask of the rows of `covariates` whose response is 0 with probability 1.

    These are the rows in the convex hull of the member's fitted rows that have this property.
    """
    model = state.spec.model
    targets = _stack_covariates(model, covariates)
    status = state.solution.status[member_index]
    has_atom = model.discrete or model.description.observation.zeros is not None
    if not has_atom or status not in (Status.BOUNDARY, Status.SEPARATED):
        return np.zeros(len(targets), bool)
    if not state.has_data:
        if not _has_one_divergent_predictor(state, member_index):
            raise ValueError(
                f"the member at index {member_index} is {Status(status).name}, and the limit of "
                "its prediction needs the fitted rows, which this fit no longer has. Fit it again, "
                "or in a batch leave it out, as select_members(fit.converged) does"
            )
        # The cone of separation rays has decided every row in the hull already.
        return np.zeros(len(targets), bool)
    row_function = separation.build_log_prob_row_function(state, member_index)
    inner = row_function.compute_inner_coordinates(state.solution.position[member_index][None])
    log_probs = row_function.compute_values(inner).ravel()
    columns = row_function.columns
    certain_mask = (log_probs > -_CERTAINTY_TOLERANCE) & _find_exact_zeros(model, columns)
    vertices = _stack_covariates(
        model, [columns[index][certain_mask] for index in model.covariate_indices]
    )
    return cone.find_cone_signs(vertices, targets) == 1


def _has_one_divergent_predictor(state: FitState, member_index: int) -> bool:
    """Return whether the model has one predictor, and every other parameter is regular."""
    solution = state.solution
    predictors = state.spec.model.predictors
    layout = state.spec.layout
    linear_mask = layout.build_predictor_mask(predictors) & ~layout.link_scale_mask
    irregular_mask = solution.divergence_signs[member_index] != 0
    irregular_mask |= solution.undetermined_mask[member_index]
    return len(predictors) == 1 and not irregular_mask[~linear_mask].any()


def _find_exact_zeros(model: Model, columns: Sequence[Array]) -> Array:
    """Return the mask of rows whose response is an uncensored 0 from at least one trial.

    A row that is censored at 0, or has no trials, has probability 1 in any fit.
    """
    columns_by_name = dict(zip((column.name for column in model.columns), columns, strict=True))
    arrays = [columns[model.response]]
    arrays += [columns_by_name[column.name] for column in model.description.observation.censoring]
    if "trials" in columns_by_name:
        arrays.append(columns_by_name["trials"] == 0)
    return ~np.column_stack(arrays).any(1)


def _stack_covariates(model: Model, covariates: Sequence[Array]) -> Array:
    """Stack the design matrices after a column of ones, which makes their cone a convex hull."""
    predictors, _ = model.get_covariate_call_options()
    designs = [covariates[predictor.design_index] for predictor in predictors]
    return np.column_stack([np.ones(len(designs[0])), *designs])
