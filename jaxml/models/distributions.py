"""`wrap_distribution`: a `Model` from a distribution object, such as NumPyro's or distrax's."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.data.columns import Column, Kind
from jaxml.models import distribution_protocol as protocol
from jaxml.models.branches import only_if
from jaxml.models.description import EffectScale, ModelDescription
from jaxml.models.model import Model, Support
from jaxml.models.tail_integration import Tail, compute_log_tail
from jaxml.parameters.constraints import convert_to_parameter
from jaxml.parameters.pytrees import ParameterStructure, infer_parameter_structure
from jaxml.runtime import jax_settings, jaxprs
from jaxml.runtime.arrays import Array
from jaxml.runtime.ties import are_equal_to_rounding, evaluate_with_resolved_ties
from jaxml.runtime.tracing import FLOAT_INDEX_ERRORS

_REGRESSION_PARAMETER_NAMES = "loc", "mean", "mu", "logits", "probs", "rate", "scale"
"""The first of these that a model has is its default for `regression`."""


def wrap_distribution(make_distribution: Callable[..., Any], params: Mapping[str, Any]) -> Model:
    """Return a `Model` whose rows are independent draws from `make_distribution(**params)`.

    The model has a sampler, a mean and tails if the distribution implements `sample`, `mean` and
    `cdf`. Its density is 0 outside the distribution's `support` and `arg_constraints`. Derivatives
    are corrected where the library's formula has a tie, as `max(logits, 0)` has at `logits = 0`.

    Args:
        make_distribution: A class or function that takes the parameters by keyword and returns an
            object with a `log_prob` method in JAX, such as a NumPyro or distrax distribution.
        params: The initial value of each keyword, bare or in a constraint such as `positive`.

    Returns:
        A `Model` of one data argument, `y`. A row has the shape of one draw. The default for
        `regression` is the first of loc, mean, mu, logits, probs, rate and scale in `params`.

    Raises:
        ValueError: If `make_distribution` is not a function that returns an object with `log_prob`,
            if `params` is not a non-empty dict, or if the distribution rejects its initial values.
        TypeError: If `make_distribution` does not take the keywords in `params`.
    """
    _check_arguments(make_distribution, params)
    structure, declarations = infer_parameter_structure(params)
    initial_values = {
        name: np.asarray(convert_to_parameter(declaration).start, float)
        for name, declaration in declarations.items()
    }
    with jax_settings.use_supported_settings():
        adapter = _create_adapter(_Adapter(make_distribution, structure, initial_values))
        return _build_model(adapter, params)


@dataclass(frozen=True, eq=False)
class _Adapter:
    """The functions of a wrapped distribution. Unlike closures, its methods can be pickled.

    Each call constructs the distribution anew, and so follows any change in the factory's closure.

    Attributes:
        make_distribution: The user's factory.
        structure: The pytree structure of its keyword arguments.
        initial_values: Valid parameter values, by flat name.
        is_discrete: Whether the response takes integer values only.
        needs_integer_dtype: Whether `log_prob` uses the response as an index.
        has_constant_support: Whether the support is independent of the parameters.
        has_closed_support: Whether a continuous scalar support contains one of its bounds.
    """

    make_distribution: Callable[..., Any]
    structure: ParameterStructure
    initial_values: Mapping[str, Array]
    is_discrete: bool = False
    needs_integer_dtype: bool = False
    has_constant_support: bool = False
    has_closed_support: bool = False

    def build_distribution(self, values: Mapping[str, Array]) -> Any:
        arrays = {name: jnp.asarray(value, float) for name, value in values.items()}
        return self.make_distribution(**self.structure.build_tree(arrays))

    def is_possible_response(self, y: Array) -> Array:
        """Return whether `y` meets the conditions that do not depend on the parameters."""
        distribution = self.build_distribution(self.initial_values)
        _check_row_shape(distribution, y)
        is_possible = jnp.all(y == jnp.floor(y)) if self.is_discrete else jnp.asarray(True)
        if self.has_constant_support:
            return is_possible & protocol.is_in_support(distribution, y)
        return is_possible

    def compute_log_prob(self, params: Any, y: Array) -> Array:
        return self._compute_log_prob(self._flatten_params(params), jnp.asarray(y, float))

    def compute_mean(self, params: Any) -> Array:
        return self._call_if_valid(protocol.compute_mean, params)

    def draw_response(self, key: Array, params: Any) -> Array:
        return self._call_if_valid(functools.partial(protocol.draw_sample, key=key), params)

    def compute_log_tail(self, sign: int, params: Any, y: Array) -> Array:
        """Return log P(Y > y) if `sign` is 1, or log P(Y <= y) if it is -1, for any real `y`."""
        values = self._flatten_params(params)
        y = jnp.asarray(y, float)
        y = jnp.floor(y) if self.is_discrete else y
        distribution = self.build_distribution(jax.lax.stop_gradient(values))
        lower, upper = protocol.get_support_bounds(distribution)
        # A library's `cdf` may return any value outside the support.
        is_below = (y < lower) | (y == -jnp.inf) if self.is_discrete else y <= lower
        is_outside = is_below | (y >= upper)
        is_valid = protocol.has_valid_arguments(distribution)
        tail = Tail(
            sign=sign,
            is_discrete=self.is_discrete,
            compute_probability=functools.partial(self._compute_tail_probability, sign),
            compute_log_prob=self._compute_log_prob,
            compute_log_prob_value=self._compute_log_prob_value,
            compute_bound=lambda values: protocol.get_support_bounds(
                self.build_distribution(values)
            )[sign > 0],
        )
        log_tail = compute_log_tail(tail, *only_if(is_valid & ~is_outside, (values, y)))
        saturated_log_tail = jnp.where(is_below == (sign > 0), 0, -jnp.inf)
        return jnp.where(is_valid, jnp.where(is_outside, saturated_log_tail, log_tail), jnp.nan)

    def call_log_prob(self, values: Mapping[str, Array], y: Array) -> Array:
        """Return the library's log-density, summed over the independent entries of a row."""
        distribution = self.build_distribution(values)
        log_prob = distribution.log_prob(y.astype(int) if self.needs_integer_dtype else y)
        if jnp.ndim(log_prob) and protocol.get_row_shape(distribution) is None:
            raise ValueError(
                f"log_prob of {type(distribution).__name__} must return one number for a row of y, "
                f"but returns shape {jnp.shape(log_prob)}"
            )
        return jnp.sum(protocol.remove_probability_clipping(distribution, log_prob), dtype=float)

    def _flatten_params(self, params: Any) -> dict[str, Array]:
        values = self.structure.flatten_tree(params)
        return {name: jnp.asarray(value, float) for name, value in values.items()}

    def _has_positive_density(self, values: Mapping[str, Array], y: Array) -> Array:
        distribution = self.build_distribution(jax.lax.stop_gradient(values))
        _check_row_shape(distribution, y)
        return protocol.has_valid_arguments(distribution) & protocol.is_in_support(distribution, y)

    def _compute_log_prob_value(self, values: Mapping[str, Array], y: Array) -> Array:
        return jnp.where(
            self._has_positive_density(values, y), self.call_log_prob(values, y), -jnp.inf
        )

    def _compute_log_prob(self, values: Mapping[str, Array], y: Array) -> Array:
        is_positive = self._has_positive_density(values, y)
        if self.has_closed_support:
            y = self._move_off_bound(jax.lax.stop_gradient(values), y)
        values, y = only_if(is_positive, (values, y))
        log_prob = evaluate_with_resolved_ties(lambda values: self.call_log_prob(values, y), values)
        return jnp.where(is_positive, log_prob, -jnp.inf)

    def _move_off_bound(self, values: Mapping[str, Array], y: Array) -> Array:
        """Replace a `y` on a bound of the support by an adjacent value that has the same density.

        A library may treat the bound as a special case without derivatives, as NumPyro's Beta does.
        """
        lower, upper = protocol.get_support_bounds(self.build_distribution(values))
        float_info = jnp.finfo(y.dtype)
        constant_y = jax.lax.stop_gradient(y)
        step = float_info.eps * jnp.abs(constant_y) + float(float_info.tiny) ** 0.25
        step = jnp.where(y == lower, step, jnp.where(y == upper, -step, 0))
        points = jnp.stack([constant_y + step, constant_y])
        log_probs = jax.vmap(self.call_log_prob, (None, 0))(values, points)
        return y + jnp.where(are_equal_to_rounding(*log_probs), step, 0)

    def _compute_tail_probability(self, sign: int, values: Mapping[str, Array], y: Array) -> Array:
        response = y.astype(int) if self.needs_integer_dtype else y
        cdf = evaluate_with_resolved_ties(
            lambda values: jnp.asarray(self.build_distribution(values).cdf(response), float), values
        )
        return 1 - cdf if sign > 0 else cdf

    def _call_if_valid(self, function: Callable[[Any], Array], params: Any) -> Array:
        """Return `function(distribution)`; NaN or the least integer if a parameter is invalid."""
        values = self._flatten_params(params)
        is_valid = protocol.has_valid_arguments(self.build_distribution(values))
        # A rejection sampler may not terminate at invalid parameters.
        valid_values = {
            name: jnp.where(is_valid, value, self.initial_values[name])
            for name, value in values.items()
        }
        result = function(self.build_distribution(valid_values))
        is_integer = jnp.issubdtype(result.dtype, jnp.integer)
        return jnp.where(is_valid, result, jnp.iinfo(result.dtype).min if is_integer else jnp.nan)


def _check_arguments(make_distribution: Any, params: Any) -> None:
    is_instance = hasattr(make_distribution, "log_prob") and not isinstance(make_distribution, type)
    if is_instance or not callable(make_distribution):
        raise ValueError(
            "make_distribution must be a class or function that returns a distribution, such as "
            f"Normal and not Normal(0, 1); got an instance of {type(make_distribution).__name__}"
        )
    if not isinstance(params, Mapping) or not params:
        raise ValueError(
            "params must be a dict with the initial value of at least one keyword argument of "
            f"make_distribution, not {params!r}"
        )


def _check_row_shape(distribution: Any, y: Array) -> None:
    """Raise ValueError unless `y` has the shape of a draw, since `log_prob` would broadcast it."""
    row_shape = protocol.get_row_shape(distribution)
    if row_shape is not None and jnp.shape(y) != row_shape:
        raise ValueError(
            f"a draw from {type(distribution).__name__} has shape {row_shape}, "
            f"but a row of y has shape {jnp.shape(y)}"
        )


def _is_implemented(function: Callable[..., Any], *arguments: Any) -> bool:
    """Return whether `function` can be traced. A base class may define a method that raises."""
    try:
        jax.eval_shape(function, *arguments)
    except NotImplementedError:
        return False
    return True


def _has_attribute(distribution: Any, name: str) -> bool:
    """Return whether `name` is defined, without evaluating a property, as `hasattr` would."""
    return name in dir(distribution)


def _can_sample(adapter: _Adapter, distribution: Any) -> bool:
    return _has_attribute(distribution, "sample") and _is_implemented(
        adapter.draw_response, jax.random.key(0), adapter.initial_values
    )


def _create_adapter(adapter: _Adapter) -> _Adapter:
    """Return `adapter` with the properties of its distribution at the initial values."""
    values = adapter.initial_values
    distribution = adapter.build_distribution(values)
    if not hasattr(distribution, "log_prob"):
        raise ValueError(
            "make_distribution must return an object with a log_prob method, "
            f"not {type(distribution).__name__}"
        )
    if not protocol.has_valid_arguments(distribution):
        raise ValueError(
            f"params {values} are outside the arg_constraints of {type(distribution).__name__}"
        )
    row_shape = protocol.get_row_shape(distribution)
    y = np.zeros(row_shape or ())
    is_discrete = _is_discrete(adapter, distribution)
    support_jaxpr = jax.make_jaxpr(
        lambda values: protocol.is_in_support(adapter.build_distribution(values), y)
    )(values)
    has_constant_support = not jaxprs.list_connecting_equations(support_jaxpr)
    has_closed_support = (
        has_constant_support
        and not is_discrete
        and row_shape == ()
        and any(
            np.isfinite(bound) and protocol.is_in_support(distribution, bound)
            for bound in protocol.get_support_bounds(distribution)
        )
    )
    return replace(
        adapter,
        is_discrete=is_discrete,
        needs_integer_dtype=is_discrete and not _accepts_float_response(adapter, y),
        has_constant_support=has_constant_support,
        has_closed_support=has_closed_support,
    )


def _is_discrete(adapter: _Adapter, distribution: Any) -> bool:
    """Read `support.is_discrete`, or else infer it from the dtype of a draw."""
    support = protocol.get_support(distribution)
    if hasattr(support, "is_discrete"):
        return bool(support.is_discrete)
    if not _can_sample(adapter, distribution):
        return False
    draw = jax.eval_shape(lambda key: protocol.draw_sample(distribution, key), jax.random.key(0))
    return not jnp.issubdtype(draw.dtype, jnp.floating)


def _accepts_float_response(adapter: _Adapter, y: Array) -> bool:
    try:
        jax.eval_shape(adapter.call_log_prob, adapter.initial_values, y)
    except FLOAT_INDEX_ERRORS:
        return False
    return True


def _select_column_kind(adapter: _Adapter, distribution: Any) -> Kind:
    row_shape = protocol.get_row_shape(distribution)
    if row_shape is None or len(row_shape) > 1:
        return Kind.ANY
    if row_shape:
        return Kind.VECTOR
    # A support with a declared bound, such as a Binomial's, may change with the factory's closure.
    is_binary = (
        adapter.is_discrete
        and not np.isfinite(protocol.get_support_bounds(distribution)).any()
        and [y for y in range(-1, 3) if adapter.is_possible_response(y)] == [0, 1]
    )
    return Kind.BINARY if is_binary else Kind.NUMBER


def _build_support(adapter: _Adapter, distribution: Any) -> Support | None:
    support = protocol.get_support(distribution)
    if support is not None and adapter.has_constant_support:
        expected = f"y must be in {support!r}, the support of {type(distribution).__name__}"
        return Support(adapter.is_possible_response, expected)
    if adapter.is_discrete:
        return Support(adapter.is_possible_response, "y must be an integer")
    return None


def _build_model(adapter: _Adapter, params: Mapping[str, Any]) -> Model:
    values = adapter.initial_values
    distribution = adapter.build_distribution(values)
    has_mean = _has_attribute(distribution, "mean") and _is_implemented(
        adapter.compute_mean, values
    )
    y = np.zeros((), int if adapter.needs_integer_dtype else float)
    has_tails = (
        not protocol.get_row_shape(distribution)
        and _has_attribute(distribution, "cdf")
        and _is_implemented(lambda y: distribution.cdf(y), y)
    )
    return Model(
        adapter.compute_log_prob,
        dict(params),
        name=type(distribution).__name__,
        columns=(Column("y", _select_column_kind(adapter, distribution)),),
        support=_build_support(adapter, distribution),
        sampler=adapter.draw_response if _can_sample(adapter, distribution) else None,
        mean=adapter.compute_mean if has_mean else None,
        log_cdf=functools.partial(adapter.compute_log_tail, -1) if has_tails else None,
        log_sf=functools.partial(adapter.compute_log_tail, 1) if has_tails else None,
        discrete=adapter.is_discrete,
        regress_on=next((name for name in _REGRESSION_PARAMETER_NAMES if name in values), None),
        description=ModelDescription(
            scales={"logits": EffectScale.LOG} if "logits" in values else {}
        ),
    )
