"""Simulation studies and sample sizes: the behaviour of an estimator at known parameters."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from jaxml.data import checks
from jaxml.data.columns import Kind
from jaxml.data.dataset import Dataset
from jaxml.estimation.labelled_options import align_options
from jaxml.estimation.options import FitOptions, FitPlan, create_plan
from jaxml.estimation.validation import ValidatedData
from jaxml.inference import constrained_scale, label_switching, regularity, simulation
from jaxml.inference.information import compute_inverse_fisher_factor
from jaxml.models.model import GROUPS_UNSUPPORTED_MESSAGE, Model
from jaxml.parameters.constraints import SimplexWithZeros
from jaxml.parameters.layout import Layout
from jaxml.parameters.linked_values import ParameterValues
from jaxml.problems.solution import Solution, create_unconverged_solution
from jaxml.results.encoder import DataEncoder
from jaxml.runtime.arrays import Array
from jaxml.runtime.devices import create_placement
from jaxml.runtime.display import format_number, format_text_table
from jaxml.simulation import measures
from jaxml.simulation.estimator_results import split_entries
from jaxml.simulation.results import Simulation, SimulationRow, format_with_mcse
from jaxml.status import Status, is_maximum_confirmed

if TYPE_CHECKING:
    from pandas import DataFrame

ValuesByName = dict[str, Any]

_MEASURE_NAMES = "bias", "variance", "mse", "coverage"


@dataclasses.dataclass(frozen=True, repr=False)
class Study:
    """The results of `study`, by parameter name. If `n` is a list, each has a leading axis for it.

    `bias`, `variance` and `mse` use the finite estimates, which include those at a finite boundary.
    A replicate with no estimate is NaN in `estimates`. Exchangeable components of a mixture are
    matched to those of `truth`.

    Attributes:
        n: The number of rows in each replicate, or a list of such numbers.
        reps: The number of replicates for each `n`.
        truth: The parameters from which the data were drawn, without an axis for `n`.
        estimates: The estimates, with an axis for the replicates.
        bias: The mean of the estimates minus `truth`.
        variance: The sample variance of the estimates.
        mse: The mean squared error of the estimates.
        coverage: The fraction of Wald intervals that contain `truth`. An interval that does not
            exist counts as a miss.
        cramer_rao: The least variance of an unbiased estimator that knows the true values of the
            fixed parameters. It is NaN where the information is singular or infinite.
        monte_carlo_se: The standard errors of "bias", "variance", "mse" and "coverage".
        status_counts: The number of replicates with each `Status`.
    """

    n: Any
    reps: int
    truth: ValuesByName
    estimates: ValuesByName
    bias: ValuesByName
    variance: ValuesByName
    mse: ValuesByName
    coverage: ValuesByName
    cramer_rao: ValuesByName
    monte_carlo_se: dict[str, ValuesByName]
    status_counts: dict[Status, Any]
    _encoder: DataEncoder
    _simulation: Simulation

    def table(self) -> "DataFrame":
        """Return the measures as `Simulation.table` does, with the columns `n` and `cramer_rao`."""
        return self._simulation.table().assign(cramer_rao=self._flatten_bounds())

    def _flatten_bounds(self) -> Array:
        bounds = self._encoder.model.structure.flatten_tree(self.cramer_rao).values()
        return np.hstack([np.reshape(bound, (np.size(self.n), -1)) for bound in bounds]).ravel()

    def __repr__(self) -> str:
        rows = [
            (
                record["parameter"],
                str(record["n"]),
                *(format_with_mcse(record, name) for name in _MEASURE_NAMES),
                format_number(bound, 4),
            )
            for record, bound in zip(self._simulation._records, self._flatten_bounds(), strict=True)
        ]
        status_text = ", ".join(
            f"{np.sum(counts):,} {status}"
            for status, counts in self.status_counts.items()
            if np.any(counts)
        )
        table = format_text_table([("", "n", *_MEASURE_NAMES, "Cramér-Rao"), *rows])
        return f"{self._encoder.model.name}: {self.reps:,} replicates\n{table}\n{status_text}"


class _StudySpec(NamedTuple):
    """A model with its true parameters.

    Attributes:
        plan: How each replicate is fitted.
        covariates: All the rows that the user passed.
        true_params: The true parameters by name.
        flat_true_params: The same values as a flat, constrained vector.
        true_position: The same values as an unconstrained vector. Fixed parameters have their true
            values too, even if `fixed=` gives the fits other ones.
        encoder: The parameter names and labels.
    """

    plan: FitPlan
    covariates: tuple[Array, ...]
    true_params: ParameterValues
    flat_true_params: Array
    true_position: Array
    encoder: DataEncoder


def study(
    model: Model,
    truth: ParameterValues,
    *given: Any,
    n: int | Sequence[int] | None = None,
    reps: int = 1000,
    seed: int = 0,
    level: float = 0.95,
    **options: Any,
) -> Study:
    """Draw `reps` data sets of `n` rows from `model` at `truth`, and fit them all.

    Args:
        model: A `Model` with a sampler, and without random effects.
        truth: The true parameters. A parameter that is omitted takes its value from `fixed=`.
        *given: The model's covariates: for a regression X, and then trials or an offset.
        n: The number of rows in each replicate, or a list of such numbers. The first `n` rows of
            `given` are used, and the default is all of them.
        reps: Number of replicates; at least 2.
        seed: Seed of the random number generator. The same seed gives the same replicates.
        level: Confidence level of the Wald intervals whose coverage is measured.
        **options: Options of `fit`, applied to every replicate.

    Returns:
        A `Study` with the estimates and their bias, variance, mean squared error and coverage.

    Raises:
        ValueError: If `model` cannot be simulated or has random effects; if its covariates are
            missing; if `truth`, `reps` or `level` is invalid; or if `n` is not a positive integer
            or exceeds the rows of `given`.
        TypeError: If an option is unknown.
    """
    with create_placement(options.get("devices")).use_local_device():
        study_spec = _build_study_spec(model, truth, given, cast(FitOptions, options))
    max_row_count = study_spec.covariates[0].shape[0] if study_spec.covariates else None
    n = max_row_count if n is None else n
    n_array = np.asarray(n)
    sample_sizes = np.atleast_1d(n_array)
    if sample_sizes.dtype.kind not in "iu" or not sample_sizes.size or sample_sizes.min() < 1:
        raise ValueError(f"n must be a positive whole number or a list of them, not {n!r}")
    if max_row_count and sample_sizes.max() > max_row_count:
        raise ValueError(f"n is {sample_sizes.max()}, but only {max_row_count} rows were given")
    runs = [_run_replicates(study_spec, int(size), reps, seed, level) for size in sample_sizes]
    results, statuses, variance_bounds = zip(*runs, strict=True)
    measures.warn_about_failures(results)
    rows = [
        SimulationRow({"n": size, "estimator": model.name, "parameter": label}, replicates)
        for size, result in zip(sample_sizes.tolist(), results, strict=True)
        for label, replicates in result.items()
    ]
    status_array = np.reshape(statuses, (*n_array.shape, reps))
    summary = Simulation(reps, level, rows)

    def unflatten_result(flat_values: Array) -> ValuesByName:
        return study_spec.encoder.unflatten_params(flat_values if n_array.ndim else flat_values[0])

    def unflatten_measure(name: str) -> ValuesByName:
        values = [record[name] for record in summary._records]
        return unflatten_result(np.reshape(values, (len(sample_sizes), -1)))

    estimates = np.reshape([row.replicates.estimate for row in rows], (len(sample_sizes), -1, reps))
    return Study(
        n=n,
        reps=reps,
        truth=study_spec.encoder.unflatten_params(study_spec.flat_true_params),
        estimates=unflatten_result(estimates.mT),
        **{name: unflatten_measure(name) for name in _MEASURE_NAMES},
        cramer_rao=unflatten_result(np.array(variance_bounds)),
        monte_carlo_se={name: unflatten_measure(f"{name}_mcse") for name in _MEASURE_NAMES},
        status_counts={status: (status_array == status).sum(-1) for status in Status},
        _encoder=study_spec.encoder,
        _simulation=summary,
    )


def sample_size(
    model: Model,
    truth: ParameterValues,
    *given: Any,
    margin: float,
    level: float = 0.95,
    fixed: ParameterValues | None = None,
) -> ValuesByName:
    """Compute how many rows put each estimate within `margin` of `truth`, with probability `level`.

    The result comes from the Fisher information, so it holds for large samples.

    >>> import jaxml
    >>> int(jaxml.sample_size(jaxml.bernoulli, {"p": 0.6}, margin=0.05)["p"])
    369

    Args:
        model: A `Model` with a sampler, and without random effects.
        truth: The assumed parameters.
        *given: For a regression, covariates like those that will be collected.
        margin: The largest acceptable absolute error of an estimate; positive.
        level: The required probability, strictly between 0 and 1.
        fixed: The parameters that will not be estimated, as for `fit`.

    Returns:
        The number of rows for each parameter, with the structure of `Fit.params`.

    Raises:
        ValueError: If `margin`, `level` or `truth` is invalid; if `model` cannot be simulated or
            its covariates are missing; or if the information at `truth` is singular or infinite.
    """
    if not margin > 0:
        raise ValueError(f"margin must be positive, not {margin}")
    study_spec = _build_study_spec(model, truth, given, {"fixed": fixed})
    variance = _compute_single_row_variance(study_spec, study_spec.covariates, 0)
    if np.isnan(variance).any():
        raise ValueError(
            "the information at this truth is singular or infinite, so it gives no sample size"
        )
    z = constrained_scale.compute_critical_z(level)
    row_counts = np.ceil(variance * (z / margin) ** 2 - 1e-9)
    return study_spec.encoder.unflatten_params(row_counts.astype(int))


def _build_study_spec(
    model: Model, truth: ParameterValues, covariates: Sequence[Any], options: FitOptions
) -> _StudySpec:
    if not isinstance(model, Model):
        raise ValueError("a study needs a Model with a sampler")
    if model.is_marginal:
        raise ValueError(GROUPS_UNSUPPORTED_MESSAGE)
    covariate_columns = [model.columns[index] for index in model.covariate_indices]
    if len(covariates) == 0 and covariate_columns:
        names = ", ".join(column.name for column in covariate_columns)
        raise ValueError(f"{model.name} needs its ({names}) after the truth")
    flatten_tree = model.structure.flatten_tree
    column_names = model.get_covariate_column_names(covariates)
    params = model.validate_params(
        flatten_tree(options.get("fixed")) | flatten_tree(truth), column_names
    )
    arrays = model.validate_covariates(covariates)
    checks.check_finite_columns(covariate_columns, arrays)
    # One draw gives the shape of the response, and one prediction the number of classes.
    first_rows = [array[:1] for array in arrays]
    example_response = model.sample(0, params, *first_rows, n=1)
    data = [*arrays[: model.response], example_response, *arrays[model.response :]]
    has_classes = model.columns[model.response].kind is Kind.CLASS
    class_count = model.predict(params, *first_rows).shape[-1] if has_classes else 0
    row_shapes = tuple(array.shape[1:] for array in data)
    validated_data = ValidatedData(
        model=model,
        arrays=tuple(data),
        stacked_flags=(False,) * len(data),
        classes=np.arange(class_count) if has_classes else None,
        column_names=tuple(column_names),
    )
    options = align_options(options, validated_data)
    plan = create_plan(model, row_shapes, class_count, 1, options)
    layout = plan.spec.layout
    flat_params = np.concatenate(
        [np.broadcast_to(params[name], slot.shape).ravel() for name, slot in layout.slots.items()]
    )
    plan_at_truth = create_plan(model, row_shapes, class_count, 1, options | {"init": params})
    position = _restore_true_values(
        layout,
        plan_at_truth.solver_options.initial_position,
        plan.solver_options.fixed_mask,
        params,
    )
    return _StudySpec(
        plan=plan,
        covariates=arrays,
        true_params=params,
        flat_true_params=flat_params,
        true_position=position,
        encoder=DataEncoder(model, layout),
    )


def _restore_true_values(
    layout: Layout, position: Array, fixed_mask: Array, params: ParameterValues
) -> Array:
    """Return `position` with the true `params` at the fixed coordinates.

    The result is NaN if `layout` cannot represent `params`.
    """
    for name, slot in layout.slots.items():
        constraint = slot.constraint
        if isinstance(constraint, SimplexWithZeros) and np.any(params[name] * constraint.zero_mask):
            return np.full_like(position, np.nan)
    return np.where(fixed_mask, layout.pack_position(params), position)


def _run_replicates(
    study_spec: _StudySpec, row_count: int, reps: int, seed: int, level: float
) -> tuple[measures.ReplicatesByLabel, Array, Array]:
    """Simulate and fit `reps` data sets of `row_count` rows.

    Returns:
        The results of each entry, the status of each replicate, and each entry's Cramér-Rao bound.
    """
    spec = study_spec.plan.spec
    solver_options = study_spec.plan.solver_options
    layout = spec.layout
    true_values = study_spec.flat_true_params
    covariates = [array[:row_count] for array in study_spec.covariates]
    sampler = simulation.create_parametric_sampler(
        spec.model, study_spec.true_params, covariates, row_count, seed
    )
    # Components are exchangeable only if their `fixed=` values agree, so the reference for matching
    # has those values in place of the true ones.
    reference = np.where(
        constrained_scale.find_dependent_entries(layout, solver_options.fixed_mask),
        constrained_scale.compute_constrained_values(layout, solver_options.initial_position),
        true_values,
    )
    labels = study_spec.encoder.get_parameter_labels()
    chunks = []
    statuses = []
    for solution in simulation.fit_replicates(
        spec, sampler, reps, row_count, solver_options, study_spec.plan.strategy
    ):
        estimates = constrained_scale.compute_constrained_estimates(layout, solution)
        estimates[~is_maximum_confirmed(solution.status)] = np.nan
        relabelling = label_switching.match_components(
            spec, solver_options.fixed_mask, estimates, reference
        )
        estimates = relabelling.apply_permutations(estimates)
        arrays = {"estimate": estimates}
        if not spec.is_shrunk:
            se = _compute_standard_errors(study_spec, covariates, solution, relabelling)
            low, high = constrained_scale.compute_wald_limits(layout, estimates, se, level)
            arrays |= {"se": se, "low": low, "high": high}
        chunks.append(split_entries(labels, true_values, arrays))
        statuses.append(solution.status)
    variance_bound = _compute_single_row_variance(study_spec, covariates, seed) / row_count
    return measures.concatenate_replicates(chunks), np.concatenate(statuses), variance_bound


def _compute_standard_errors(
    study_spec: _StudySpec,
    covariates: Sequence[Array],
    solution: Solution,
    relabelling: label_switching.Relabelling,
) -> Array:
    """Return the standard errors after `relabelling`, with shape (replicates, entries)."""
    layout = study_spec.plan.spec.layout
    fixed_mask = study_spec.plan.solver_options.fixed_mask
    if not solution.covariance_factor.shape[-1]:
        return np.full((len(solution.status), layout.constrained_size), np.nan)
    nonregular_mask = _find_nonregular_positions(study_spec, covariates, solution.position)
    covariance_factor = regularity.mask_nonregular_covariance(
        solution.covariance_factor, nonregular_mask, fixed_mask
    )
    covariance_factor = constrained_scale.compute_constrained_cov_factor(
        layout, solution._replace(covariance_factor=covariance_factor), fixed_mask
    )
    return np.linalg.norm(relabelling.apply_permutations(covariance_factor), axis=2)


def _find_nonregular_positions(
    study_spec: _StudySpec, covariates: Sequence[Array], positions: Array
) -> Array:
    """Return the mask of the `positions` that violate one of the model's regularity limits."""
    spec = study_spec.plan.spec
    response_index = spec.model.response
    dataset = Dataset((*covariates[:response_index], None, *covariates[response_index:]), None)
    violation_masks = regularity.find_violated_limits(
        spec.model, spec.layout, positions, lambda _: dataset
    )
    return violation_masks.any(0)


def _compute_single_row_variance(
    study_spec: _StudySpec, covariates: Sequence[Array], seed: int
) -> Array:
    """Return each entry's Cramér-Rao bound for one row, or NaN if the truth is not regular."""
    position = study_spec.true_position
    if (
        np.isnan(position).any()
        or _find_nonregular_positions(study_spec, covariates, position[None])[0]
    ):
        return np.full_like(study_spec.flat_true_params, np.nan, float)
    spec = study_spec.plan.spec._replace(penalty=None, prior=None)
    fixed_mask = study_spec.plan.solver_options.fixed_mask
    covariance_factor = compute_inverse_fisher_factor(spec, position, fixed_mask, covariates, seed)
    solution = create_unconverged_solution(
        position[None], np.zeros(1), covariance_factor[None], np.zeros(1, int)
    )
    solution.status[:] = Status.CONVERGED
    return constrained_scale.compute_constrained_se(spec.layout, solution, fixed_mask)[0] ** 2
