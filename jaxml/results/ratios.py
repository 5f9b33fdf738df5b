"""Selection of the entries of a fit that are coefficients, and of those that are log ratios."""

import ast
import dataclasses
import math
import re
import sys

import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.inference import constrained_scale
from jaxml.models.description import EffectScale, Link
from jaxml.parameters.predictor import Predictor
from jaxml.results.estimates import Estimates
from jaxml.runtime.arrays import Array
from jaxml.status import Status

_MAX_PROBED_COORDINATES = 64
_RESPONSE_SCALE_REASON = (
    "the coefficients are differences in the response, which is not known to be a natural "
    'logarithm (fit "np.log(y) ~ x", or regression(lognormal), for ratios of geometric means)'
)


def select_coefficients(fit: Estimates) -> Array:
    """Return the mask of coefficients, which in a user's model include unconstrained parameters."""
    layout = fit._encoder.layout
    mask = layout.build_predictor_mask(fit.model.predictors)
    if not fit.model.is_builtin:
        mask |= ~layout.link_scale_mask
    return constrained_scale.find_dependent_entries(layout, mask)


def select_log_ratios(fit: Estimates) -> Array:
    """Return the mask of entries that are log ratios or, in a user's model, may be.

    Raises:
        ValueError: If there is no such entry.
    """
    row_summary = fit._state.row_summary
    if row_summary is not None and row_summary.log_ratio_mask is not None:
        return row_summary.log_ratio_mask
    model = fit.model
    layout = fit._encoder.layout
    reasons = {
        predictor: _explain_missing_ratio(fit, predictor, link)
        for predictor, link in zip(model.predictors, model.description.links, strict=True)
    }
    if reasons and all(reasons.values()):
        raise _build_ratio_error(reasons[model.predictors[0]])
    if reasons:
        predictors = [predictor for predictor, reason in reasons.items() if reason is None]
        mask = constrained_scale.find_dependent_entries(
            layout, layout.build_predictor_mask(predictors)
        )
    else:
        mask = select_coefficients(fit)
        if (
            mask.any()
            and not _has_log_response(fit)
            and _has_location_coordinate(fit, ~layout.link_scale_mask)
        ):
            raise _build_ratio_error(_RESPONSE_SCALE_REASON)
    if not mask.any():
        raise ValueError(f"exp=True turns coefficients into ratios, but {model.name} has none")
    return mask


def _build_ratio_error(reason: str | None) -> ValueError:
    return ValueError(
        f"exp=True turns log ratios into ratios, but {reason}. Use table() for the coefficients, "
        "or effects() for their effect on the mean"
    )


def _explain_missing_ratio(fit: Estimates, predictor: Predictor, link: Link) -> str | None:
    """Return why the coefficients of `predictor` are not log ratios, or None if they may be."""
    if link.scale is EffectScale.PROBIT:
        return "the coefficients under a probit link are not log ratios"
    if link.scale is EffectScale.LINEAR:
        return f"under an identity link the coefficients are differences in {link.parameter!r}"
    is_location = link.scale is EffectScale.RESPONSE or (
        link.scale is EffectScale.UNKNOWN
        and _has_location_coordinate(fit, fit._encoder.layout.build_predictor_mask([predictor]))
    )
    if is_location and not _has_log_response(fit):
        return _RESPONSE_SCALE_REASON
    if link.scale is EffectScale.UNKNOWN and _exceeds_log_range(fit, predictor):
        return (
            f"the coefficients are differences in {link.parameter!r}, which is too large to be "
            "a logarithm"
        )
    return None


def _has_location_coordinate(fit: Estimates, coordinate_mask: Array) -> bool:
    """Return whether a coordinate in `coordinate_mask` is a location parameter of the response.

    It is one if adding the same shift to it and to the response leaves the loss unchanged. A user's
    model declares no scales, but such a coordinate is in the units of the response.
    """
    member_indices = np.flatnonzero(fit._state.solution.status == Status.CONVERGED)
    if fit.model.discrete or fit.model.is_marginal or not len(member_indices):
        return False
    state = fit._state.select_member(int(member_indices[0]))
    partition = state.partitions[0]
    data = list(partition.dataset.columns)
    response = np.asarray(data[fit.model.response])
    standard_deviation = response.std()
    if response.dtype == bool or not standard_deviation > 0:
        return False
    # An integer shift keeps the dtype of an integer response, which may be used as an index.
    shift = standard_deviation if np.any(response % 1) else math.ceil(standard_deviation)
    data[fit.model.response] = response + shift
    shifted_dataset = Dataset(tuple(data), partition.dataset.weights)
    shifted_partition = dataclasses.replace(partition, dataset=shifted_dataset)
    problem = shifted_partition.build_problem(state.spec._replace(penalty=None, prior=None))
    coordinates = np.flatnonzero(coordinate_mask)[:_MAX_PROBED_COORDINATES]
    steps = shift * (coordinates[:, None] == np.arange(len(coordinate_mask)))
    losses = problem.compute_loss(np.zeros(len(steps), int), state.solution.position + steps)
    tolerance = np.sqrt(np.finfo(problem.dtype).eps)
    return bool(np.isclose(losses, -state.loglik[0], rtol=tolerance, atol=tolerance).any())


def _has_log_response(fit: Estimates) -> bool:
    """Return whether the left side of the fit's formula is a natural logarithm."""
    text = fit._encoder.get_data_names()[fit.model.response]
    try:
        return _is_logarithm(ast.parse(re.sub("`[^`]*`", "column", text.strip()), mode="eval").body)
    except SyntaxError:
        return False


def _is_logarithm(node: ast.expr) -> bool:
    match node:
        case ast.Call(func=ast.Name(id="I"), args=[argument]) | ast.Set(elts=[argument]):
            return _is_logarithm(argument)
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=[_]):
            return name in ("log", "log1p")
        case ast.BinOp(op=ast.Add() | ast.Sub(), left=left, right=right):
            return _is_logarithm(left) and _is_logarithm(right)
    return False


def _exceeds_log_range(fit: Estimates, predictor: Predictor) -> bool:
    """Return whether the exponential of the linear predictor overflows in some fitted row."""
    solution = fit._state.solution
    converged_indices = np.flatnonzero(solution.status == Status.CONVERGED)
    if not len(converged_indices):
        return False
    member_index = int(converged_indices[0])
    partition, index_in_partition = fit._state.locate_member(member_index)
    design = partition.get_member_dataset(index_in_partition).columns[predictor.design_index]
    product = predictor.compute_product(
        fit._encoder.layout.unpack_params(solution.position[member_index]), design
    )
    return bool(np.abs(product).max() > math.log(sys.float_info.max))
