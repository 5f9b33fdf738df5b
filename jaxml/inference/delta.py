"""The delta method: standard errors and intervals for functions of the parameters."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.inference import constrained_scale, frank_wolfe, function_limits, identification
from jaxml.inference.fit_state import FitState
from jaxml.inference.function_limits import OutputLimits
from jaxml.inference.identification import MaximiserSet
from jaxml.inference.quantity import DerivedQuantity
from jaxml.runtime import compilation, tracing
from jaxml.runtime.arrays import Array, compute_padded_row_count
from jaxml.runtime.row_mapping import map_rows
from jaxml.status import Status

_MAX_FORWARD_MODE_PARAMETER_COUNT = 32
"""Up to this size forward mode is cheap, and it keeps a NaN in one output out of the others."""


class DeltaMethodQuantity(DerivedQuantity):
    """A JAX function of the flat constrained entries, evaluated at each member's estimates.

    Attributes:
        member_estimates: (members, outputs). It holds limits where the estimates diverge, and NaN
            where an output is undetermined.
        covariance_factor: (members, outputs, coordinates), a factor of the covariance of the
            outputs. It is NaN for an output without a standard error.
    """

    def __init__(
        self, function: Callable[[Array], Any], state: FitState, covariance_factor: Array
    ) -> None:
        state.check_has_hessian("a covariance")
        layout = state.spec.layout
        solution = state.solution
        self._position = solution.position.astype(float)
        self._parameter_covariance_factor, irregular_mask = identification.mask_covariance_factor(
            state, covariance_factor
        )
        # Trace once, so that later intervals use this function even if its closure changes.
        self._traced_function, self._output_shapes = tracing.trace_function(
            lambda point: function(constrained_scale.compute_constrained_values(layout, point)),
            tracing.get_abstract_shapes(self._position[0]),
        )
        _check_indices_in_range(self._traced_function, self._position)
        self._leaf_sizes = [math.prod(leaf.shape) for leaf in jax.tree.leaves(self._output_shapes)]
        self._uses_forward_mode = layout.size <= _MAX_FORWARD_MODE_PARAMETER_COUNT
        try:
            values, gradient = self._evaluate_at_member_positions(self._position)
        except (TypeError, ValueError, NotImplementedError):
            # A custom_vjp has no forward mode, and a while_loop no reverse mode.
            self._uses_forward_mode = not self._uses_forward_mode
            values, gradient = self._evaluate_at_member_positions(self._position)
        with np.errstate(all="ignore"):
            values, no_se_mask = self._resolve_outputs(state, values, gradient, irregular_mask)
            invalid_mask = solution.status[:, None] == Status.INVALID_DATA
            self.member_estimates = np.where(invalid_mask, np.nan, values)
            no_se_mask |= invalid_mask
            self.covariance_factor = np.where(
                no_se_mask[..., None], np.nan, gradient @ self._parameter_covariance_factor
            )
        self.estimate = self.member_estimates.ravel()
        self.se = np.linalg.norm(self.covariance_factor, axis=2).ravel()
        self.member_indices = np.arange(len(values)).repeat(values.shape[1])

    def compute_wald_limits(self, z: float) -> Array:
        """Return each output's minimum and maximum over the Wald ellipsoid of radius `z`."""
        factor = self._parameter_covariance_factor

        def evaluate_whitened(whitened_points: Array) -> tuple[Array, Array]:
            positions = self._position[:, None] + whitened_points @ factor.mT
            values, gradient = self._evaluate_at_output_positions(positions)
            return values, np.nan_to_num(gradient) @ factor

        limits = frank_wolfe.find_extrema_over_ball(
            evaluate_whitened, self.covariance_factor.shape, z
        )
        return np.where(np.isnan(self.covariance_factor).any(2), np.nan, limits).reshape(2, -1)

    def evaluate_with_gradients(
        self, output_indices: Array, positions: Array
    ) -> tuple[Array, Array]:
        gradient, values = map_rows(
            lambda block: compilation.call_compiled(
                _differentiate_outputs, (self._uses_forward_mode,), self._traced_function, *block
            ),
            (positions, output_indices % sum(self._leaf_sizes)),
            compute_padded_row_count(len(output_indices)),
            should_pad=True,
        )
        return values, gradient

    def evaluate_all_outputs(self, positions: Array) -> Array:
        return np.array(
            compilation.call_compiled(_evaluate_batch, (), self._traced_function, positions)
        )

    def unflatten_outputs(self, flat_outputs: Array) -> Any:
        """Convert (..., outputs) to the pytree that the function returns, with leading axes."""
        leaves, structure = jax.tree.flatten(self._output_shapes)
        batch_shape = flat_outputs.shape[:-1]
        flat_leaves = np.split(flat_outputs, np.cumsum(self._leaf_sizes)[:-1], axis=-1)
        arrays = [
            flat_leaf.reshape((*batch_shape, *leaf.shape))[()]
            for flat_leaf, leaf in zip(flat_leaves, leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, arrays)

    def _resolve_outputs(
        self, state: FitState, values: Array, gradient: Array, irregular_mask: Array
    ) -> tuple[Array, Array]:
        def evaluate_values(position: Array) -> Array:
            return self._evaluate_at_member_positions(position)[0]

        def evaluate_gradient(position: Array) -> Array:
            return self._evaluate_at_member_positions(position)[1]

        def evaluate_limits(maximisers: MaximiserSet, _: Array) -> OutputLimits:
            limit_values = [evaluate_values(position) for position in maximisers.limit_positions]
            return OutputLimits(
                function_limits.compute_common_limit(
                    maximisers, values, limit_values, evaluate_values
                )
            )

        maximisers = identification.build_maximiser_set(state)
        return function_limits.resolve_outputs(
            maximisers, values, gradient, irregular_mask, evaluate_gradient, evaluate_limits
        )

    def _evaluate_at_member_positions(self, position: Array) -> tuple[Array, Array]:
        """Return each output and its gradient at `position`, of shape (members, p)."""
        return self._evaluate_at_output_positions(
            np.repeat(position[:, None], sum(self._leaf_sizes), axis=1)
        )

    def _evaluate_at_output_positions(self, positions: Array) -> tuple[Array, Array]:
        """Return each output and its gradient at `positions`, of shape (members, outputs, p)."""
        flat_positions = positions.reshape(-1, positions.shape[2])
        output_indices = np.arange(len(flat_positions))
        values, gradient = self.evaluate_with_gradients(output_indices, flat_positions)
        return values.reshape(positions.shape[:2]), gradient.reshape(positions.shape)


def _check_indices_in_range(function: tracing.TracedFunction, positions: Array) -> None:
    """Raise if `function` reads an array out of bounds, where JAX silently clamps the index."""
    if function.index_checked is not function:
        values = compilation.call_compiled(_evaluate_clamped_and_checked, (), function, positions)
        clamped_nan_mask, checked_nan_mask = np.isnan(np.asarray(values))
        if np.any(checked_nan_mask & ~clamped_nan_mask):
            raise ValueError(
                "the function uses an index that is out of range. Indices count from 0, and the "
                "intercept is not among the entries of coef"
            )


def _evaluate_clamped_and_checked(function: tracing.TracedFunction, positions: Array) -> Array:
    variants = function, function.index_checked
    return jnp.stack([_evaluate_batch(variant, positions) for variant in variants])


def _evaluate_batch(function: Callable[[Array], Any], positions: Array) -> Array:
    return jax.vmap(functools.partial(_evaluate_flattened, function))(positions)


def _differentiate_outputs(
    uses_forward_mode: bool,
    function: tracing.TracedFunction,
    positions: Array,
    output_indices: Array,
) -> Any:
    """Return the gradient and the value of output `output_indices[i]` at `positions[i]`."""

    def evaluate_output(position: Array, output_index: Array) -> tuple[Array, Array]:
        value = _evaluate_flattened(function, position)[output_index]
        return value, value

    jacobian_transform = jax.jacfwd if uses_forward_mode else jax.jacrev
    return jax.vmap(jacobian_transform(evaluate_output, has_aux=True))(positions, output_indices)


def _evaluate_flattened(function: Callable[[Array], Any], position: Array) -> Array:
    leaves = jax.tree.leaves(function(position))
    return jnp.concatenate(list(map(jnp.ravel, leaves)), dtype=position.dtype)
