"""Derivatives of the columns of a design matrix with respect to a numeric variable."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxml.formula.column import FrameColumn
from jaxml.formula.design import FormulaDesign
from jaxml.formula.factors import BasisColumns, ExpressionValue
from jaxml.formula.terms import FittedExpression, convert_value_to_matrix
from jaxml.inference.differences import refine_differences
from jaxml.results.variables import choose_initial_steps, compute_variable_scale
from jaxml.runtime.arrays import Array

_NEGLIGIBLE_DERIVATIVE_FRACTION = 1e-3

_SHORT_STEP_FRACTION = 1e-2

_MIN_JUMP_FRACTION = 1e-8
"""A smaller change, relative to a term's magnitude, may be rounding error."""


def differentiate_design(
    design: FormulaDesign, name: str, columns: Mapping[str, FrameColumn], fitted_values: Array
) -> Array | None:
    """Differentiate the columns `design.find_dependent_columns(name)` in each row of `columns`.

    Args:
        design: The fitted design.
        name: The variable with respect to which to differentiate.
        columns: The values of all variables in the rows at which to differentiate.
        fitted_values: The values of the variable in the fitted rows.

    Returns:
        An array of shape (rows, dependent columns), or None if in some row a term is
        discontinuous or has an infinite derivative.
    """
    row_indices = columns[name].row_indices
    terms = [term for term in design.terms if name in term.variable_names]
    if [term.factor_texts for term in terms] == [(name,)]:
        return np.ones((len(row_indices), 1))
    values = design.evaluate_expressions(columns, row_indices)
    column_indices = design.find_dependent_columns(name)
    derivative = np.zeros((len(row_indices), len(column_indices)))
    for text, fitted_expression in design.fitted_expressions.items():
        if name in fitted_expression.column_names:
            quotients = _differentiate_expression(fitted_expression, name, columns, fitted_values)
            if quotients is None:
                return None
            # Apply the product rule: a term is linear in each of its factors.
            tangent = _replace_values(values[text], quotients)
            matrix = design.encode_values({**values, text: tangent}, len(row_indices))
            factor_mask = [text in term.factor_texts for term in terms for _ in term.column_indices]
            derivative += np.where(factor_mask, matrix[:, column_indices], 0)
    return derivative


def _differentiate_expression(
    fitted_expression: FittedExpression,
    name: str,
    columns: Mapping[str, FrameColumn],
    fitted_values: Array,
) -> Array | None:
    """Return central differences of shape (rows, outputs), or None if they do not converge."""
    points = columns[name].values.astype(float)
    if not fitted_expression.expression.code:
        return np.ones((len(points), 1))
    # Clip the steps, since a spline is undefined outside the range of the fitted values.
    lower_bound = min(fitted_values.min(), points.min())
    upper_bound = max(fitted_values.max(), points.max())
    bounds = (lower_bound, upper_bound) if lower_bound < upper_bound else (-np.inf, np.inf)

    def evaluate_at(row_indices: Array, perturbed_points: Array) -> Array:
        selected_columns = {
            column_name: columns[column_name].take_rows(row_indices)
            for column_name in fitted_expression.column_names
        }
        selected_columns[name] = dataclasses.replace(
            selected_columns[name], values=perturbed_points
        )
        value = fitted_expression.evaluate_rows(
            selected_columns, selected_columns[name].row_indices
        )
        return convert_value_to_matrix(value).astype(float)

    def evaluate_quotients(row_indices: Array, steps: Array) -> Array:
        upper_points = np.clip(points[row_indices] + steps, *bounds)
        lower_points = np.clip(points[row_indices] - steps, *bounds)
        change = evaluate_at(row_indices, upper_points) - evaluate_at(row_indices, lower_points)
        return change / (upper_points - lower_points)[:, None]

    output_scales = fitted_expression.probe_values.astype(float).std(0)
    derivative_scales = output_scales / compute_variable_scale(fitted_values)
    differences = refine_differences(
        evaluate_quotients,
        points,
        choose_initial_steps(points, fitted_values),
        _NEGLIGIBLE_DERIVATIVE_FRACTION * derivative_scales,
    )
    if not differences.converged_mask.all():
        return None

    # Central differences miss a jump at the point alone, as in `I(x == 3)`. They also miss that of
    # a key, since equal steps keep its groups intact. Unequal steps to one side reveal both.
    all_indices = np.arange(len(points))
    steps = differences.step_sizes * np.linspace(0.5, 1, len(points))
    steps = np.where(points + steps > bounds[1], -steps, steps)
    values = evaluate_at(all_indices, points)
    long_changes, short_changes = (
        np.abs(evaluate_at(all_indices, np.clip(points + fraction * steps, *bounds)) - values)
        for fraction in (1, _SHORT_STEP_FRACTION)
    )
    # Unlike the change at a kink, a jump does not shrink with the step.
    min_jumps = _MIN_JUMP_FRACTION * np.maximum(output_scales, np.abs(values))
    has_jump = (short_changes > np.maximum(long_changes / 2, min_jumps)).any()
    return None if has_jump else differences.quotients


def _replace_values(value: ExpressionValue, matrix: Array) -> ExpressionValue:
    """Return a numeric value with the structure of `value` and the columns of `matrix`."""
    if isinstance(value, BasisColumns):
        return value._replace(columns=dict(zip(value.columns, matrix.T, strict=True)))
    column = value if isinstance(value, FrameColumn) else value.data
    return dataclasses.replace(column, values=matrix[:, 0])
