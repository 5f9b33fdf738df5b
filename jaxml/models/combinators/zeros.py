"""Excess zeros: a row is 0 with probability `zero`, and otherwise is drawn from a base model."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxml.data.columns import Kind
from jaxml.models.branches import only_if
from jaxml.models.combinators.composition import (
    build_noncanonical_fields,
    check_is_model,
    compute_masked_log_prob,
    insert_response,
    replace_observation_fields,
    replace_response,
    restrict_to_support,
)
from jaxml.models.combinators.nonzero import (
    compute_nonzero_mass,
    compute_zero_truncated_mean,
    draw_zero_truncated_count,
)
from jaxml.models.description import AddedZeros, Truncation
from jaxml.models.model import Model, Reparametrisation, Support, build_derived_model
from jaxml.models.special.elementary import (
    clip_log_probability,
    compute_log_add_exp,
    log1mexp,
    swap_pair_where,
)
from jaxml.models.tail_probabilities import LogTailPair, build_tail_fields
from jaxml.parameters.constraints import unit
from jaxml.parameters.linked_values import (
    ParameterValues,
    get_link_value,
    log_pair,
    rename_params,
    replace_unconstrained_value,
)
from jaxml.runtime.arrays import Array, get_namespace


def zero_inflated(model: Model) -> Model:
    """Return `model` with a further parameter `zero`, the probability of a structural zero.

    The zeros that `model` produces are additional to the structural ones. A continuous model
    produces none, so the result is then equivalent to `hurdle(model)`.

    Args:
        model: A `Model` with a scalar numeric response. A user-defined one needs `discrete=True` or
            a `support` that excludes 0.

    Returns:
        A `Model` that takes the same data.

    Raises:
        ValueError: If `model` does not meet those conditions, already has a parameter `zero`, or
            has censoring, delayed entry or random effects.
    """
    check_is_model("zero_inflated", model)
    return build_derived_model(ExcessZerosBuilder(is_hurdle=False), model)


def hurdle(model: Model) -> Model:
    """Return a model with a further parameter `zero` = P(y = 0), and `model` for nonzero rows.

    A model of counts is truncated at zero. With a continuous model, this is the two-part model.

    Args:
        model: A `Model` with a scalar numeric response. A user-defined one needs `discrete=True` or
            a `support` that excludes 0.

    Returns:
        A `Model` that takes the same data.

    Raises:
        ValueError: If `model` does not meet those conditions, already has a parameter `zero`, or
            has censoring, delayed entry or random effects.
    """
    check_is_model("hurdle", model)
    return build_derived_model(ExcessZerosBuilder(is_hurdle=True), model)


@dataclasses.dataclass(frozen=True)
class ExcessZerosBuilder:
    """The `ModelOrigin.builder` of `zero_inflated` and `hurdle`."""

    is_hurdle: bool

    def __call__(self, model: Model) -> Model:
        _check_can_add_zeros(model)
        return _build_excess_zeros(model, self.is_hurdle)


def _build_excess_zeros(model: Model, is_hurdle: bool) -> Model:
    is_zero_truncated = model.discrete and is_hurdle
    is_inflated = model.discrete and not is_hurdle

    def extract_base_params(params: ParameterValues) -> ParameterValues:
        return rename_params(params, {name: name for name in model.params})

    def compute_log_weight(params: ParameterValues, row: Sequence[Array]) -> tuple[Array, Array]:
        """Return the log of the factor that multiplies `model`'s probability of a nonzero value.

        The second result is `NonzeroMass.is_point_mass_at_one`. If it is true, `model` has no mass
        above 0, and the factor applies to its limit, a point mass at 1.
        """
        log_one_minus_zero = log_pair(params, "zero")[1]
        if not is_zero_truncated:
            return log_one_minus_zero, jnp.array(False)
        nonzero = compute_nonzero_mass(model, extract_base_params(params), row)
        log_normaliser = jnp.where(nonzero.is_point_mass_at_one, 0, nonzero.log_mass)
        return log_one_minus_zero - log_normaliser, nonzero.is_point_mass_at_one

    def compute_log_prob(params: ParameterValues, *row: Array) -> Array:
        is_zero = jnp.equal(row[model.response], 0)
        log_zero = log_pair(params, "zero")[0]
        params, row = only_if(is_inflated | ~is_zero, (params, row))
        log_weight, is_point_mass_at_one = compute_log_weight(params, row)
        base_log_prob = compute_masked_log_prob(model, extract_base_params(params), *row)
        log_base_mass = log_weight + jnp.where(
            is_point_mass_at_one & (row[model.response] == 1), 0, base_log_prob
        )
        return jnp.where(
            is_zero,
            compute_log_add_exp(log_zero, log_base_mass) if is_inflated else log_zero,
            log_base_mass,
        )

    def compute_log_tails(params: ParameterValues, *row: Array) -> LogTailPair:
        """Scale the tail of `model` that excludes 0, and take the other as its complement."""
        is_negative = jnp.less(row[model.response], 0)
        arguments = (extract_base_params(params), *row)
        log_outer_tail = model.require_function("log_sf", "tails")(
            *only_if(~is_negative, arguments)
        )
        if model.log_cdf:
            log_outer_tail = jnp.where(
                is_negative, model.log_cdf(*only_if(is_negative, arguments)), log_outer_tail
            )
        else:
            log_sf = model.require_function("log_sf", "tails")(*only_if(is_negative, arguments))
            log_outer_tail = jnp.where(
                is_negative,
                log1mexp(clip_log_probability(only_if(is_negative, log_sf))),
                log_outer_tail,
            )
        is_point_mass_at_one = compute_log_weight(params, row)[1]
        log_outer_tail = jnp.where(
            is_point_mass_at_one,
            jnp.where(row[model.response] // 1 == 0, 0, -jnp.inf),
            log_outer_tail,
        )
        is_empty = log_outer_tail == -jnp.inf
        log_outer_tail += jnp.where(
            is_empty, 0, compute_log_weight(*only_if(~is_empty, (params, row)))[0]
        )
        return swap_pair_where(
            is_negative,
            log1mexp(clip_log_probability(log_outer_tail)),
            clip_log_probability(log_outer_tail),
        )

    def compute_mean(params: ParameterValues, *covariates: Array) -> Array:
        base_mean = model.require_function("mean", "mean")(extract_base_params(params), *covariates)
        if is_zero_truncated:
            base_mean = compute_zero_truncated_mean(
                compute_nonzero_mass(
                    model, extract_base_params(params), insert_response(model, covariates, 0)
                ),
                base_mean,
            )
        return jnp.exp(log_pair(params, "zero")[1]) * base_mean

    def draw_response(key: Array, params: ParameterValues, *covariates: Array) -> Array:
        zero_key, response_key = jax.random.split(key)
        if is_zero_truncated:
            draw = draw_zero_truncated_count(
                model, response_key, extract_base_params(params), covariates
            )
        else:
            draw = model.require_function("sampler", "sampler")(
                response_key, extract_base_params(params), *covariates
            )
        return jnp.where(jax.random.bernoulli(zero_key, params["zero"]), 0, draw)

    def compute_initial_values(weights: Array, *data: Array) -> ParameterValues:
        xp = get_namespace(weights, *data)
        is_zero = data[model.response] == 0
        structural_weights = xp.where(is_zero, weights / 2 if is_inflated else weights, 0)
        # A pseudo-count of 0.5 for each outcome keeps the initial `zero` strictly between 0 and 1.
        initial_zero = {"zero": (structural_weights.sum() + 0.5) / (weights.sum() + 1)}
        if model.start is None:
            return initial_zero
        base_weights, data = restrict_to_support(model, weights, weights - structural_weights, data)
        return {**model.start(base_weights, *data), **initial_zero}

    only_parameter = next(iter(model.params)) if len(model.params) == 1 else None
    # A continuous family has no mass at 0, so inflating it gives the hurdle model.
    added_zeros = AddedZeros(not is_inflated, model.description.observation.truncation)
    return dataclasses.replace(
        model,
        log_prob=compute_log_prob,
        params={**model.params, "zero": unit(0.5)},
        name=f"{'hurdle' if is_hurdle else 'zero-inflated'} {model.name}",
        support=model.support and _add_zero_to_support(model.support, model),
        description=replace_observation_fields(model, zeros=added_zeros, truncation=Truncation()),
        start=compute_initial_values,
        sampler=model.sampler and draw_response,
        mean=model.mean and compute_mean,
        prior=model.prior
        and (lambda params: model.require_function("prior", "prior")(extract_base_params(params))),
        regress_on=model.regress_on or only_parameter,
        regress_as=model.regress_as and _add_zero_to_reparametrisation(model.regress_as),
        **(build_tail_fields(compute_log_tails) if model.log_sf else {"log_cdf": None}),
        **build_noncanonical_fields(model),
    )


def _check_can_add_zeros(model: Model) -> None:
    if "zero" in model.params:
        raise ValueError(f"{model.name} has a parameter named zero already")
    if len(model.covariate_indices) + 1 < len(model.columns):
        raise ValueError(f"add the zeros first, then the censoring or entry of {model.name}")
    if model.columns[model.response].kind in (Kind.CLASS, Kind.VECTOR):
        raise ValueError(f"the response of {model.name} is not a number, so it has no zeros")
    # A model of counts without `discrete=True` would be treated as a density, and not sum to 1.
    if model.discrete or model.is_builtin:
        return
    zero_row = replace_response(model, [jnp.ones(())] * len(model.columns), jnp.zeros(()))
    if model.support is None or model.support.holds(*zero_row):
        raise ValueError(
            f"say whether {model.name} has zeros of its own: a Model of counts needs "
            "discrete=True, and a continuous one a support= that leaves out 0"
        )


def _add_zero_to_support(support: Support, model: Model) -> Support:
    def is_in_support(*row: Array) -> Array:
        y = row[model.response]
        # The other columns, such as the trials, must still be in the support.
        nonzero_row = replace_response(model, row, get_namespace(y).where(y == 0, 1, y))
        has_only_design_covariates = len(model.covariate_indices) == len(
            {predictor.design_index for predictor in model.predictors}
        )
        return support.holds(*row) | (
            (y == 0) & (has_only_design_covariates | support.holds(*nonzero_row))
        )

    return Support(
        is_in_support, support.expected if model.discrete else f"{support.expected}, or be 0"
    )


def _add_zero_to_reparametrisation(reparametrisation: Reparametrisation) -> Reparametrisation:
    def wrap_conversion(
        function: Callable[[ParameterValues], ParameterValues],
    ) -> Callable[[ParameterValues], ParameterValues]:
        return lambda params: replace_unconstrained_value(
            function(params), "zero", *get_link_value(params, "zero")
        )

    return Reparametrisation(
        {**reparametrisation.params, "zero": unit(0.5)},
        wrap_conversion(reparametrisation.to_original),
        wrap_conversion(reparametrisation.from_original),
    )
