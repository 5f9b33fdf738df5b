"""Fixtures that compute a value, gradient and Hessian with JAX and by 100-digit differences."""

import jax
import mpmath as mp
import numpy as np
import pytest

from jaxml.runtime import compilation


@pytest.fixture(autouse=True)
def disable_xla_optimisations(request):
    """Disable XLA optimisation, which dominates the time of a program run once on few rows.

    Tests that compare precision against mpmath keep it, so that they run the same code as a fit.
    """
    option_name = "jax_disable_most_optimizations"
    previous_value = jax.config.read(option_name)
    jax.config.update(option_name, "mpmath_derivatives" not in request.fixturenames)
    yield
    jax.config.update(option_name, previous_value)


@pytest.fixture(scope="session")
def jax_derivatives():
    """Differentiate `function(point, *row)` at many points at once, forward over reverse."""

    def compute_derivatives(function, points, *columns):
        def differentiate_point(point, *row):
            def compute_gradient(point):
                value, gradient = jax.value_and_grad(function)(point, *row)
                return gradient, (value, gradient)

            hessian, (value, gradient) = jax.jacfwd(compute_gradient, has_aux=True)(point)
            return value, gradient, hessian

        arrays = (np.asarray(array, float) for array in (points, *columns))
        results = compilation.call_compiled(jax.vmap(differentiate_point), (), *arrays)
        return list(zip(*map(np.asarray, results), strict=True))

    return compute_derivatives


@pytest.fixture(scope="session")
def mpmath_derivatives():
    """Differentiate `function(*point)` at one point by central differences."""

    @mp.workdps(100)
    def compute_derivatives(function, point):
        step = mp.mpf(10) ** -20
        axes = np.eye(len(point), dtype=int)

        def evaluate_at_offset(offset):
            return function(
                *(
                    mp.mpf(x) + int(multiple) * step
                    for x, multiple in zip(point, offset, strict=True)
                )
            )

        value = evaluate_at_offset(0 * axes[0])
        forward_values = [evaluate_at_offset(axis) for axis in axes]
        backward_values = [evaluate_at_offset(-axis) for axis in axes]
        second_differences = [
            forward + backward - 2 * value
            for forward, backward in zip(forward_values, backward_values, strict=True)
        ]
        hessian = np.diag([float(difference / step**2) for difference in second_differences])
        for i, j in zip(*np.triu_indices(len(point), 1), strict=True):
            diagonal_difference = (
                evaluate_at_offset(axes[i] + axes[j])
                + evaluate_at_offset(-axes[i] - axes[j])
                - 2 * value
            )
            hessian[i, j] = hessian[j, i] = (
                diagonal_difference - second_differences[i] - second_differences[j]
            ) / (2 * step**2)
        gradient = [
            float((forward - backward) / (2 * step))
            for forward, backward in zip(forward_values, backward_values, strict=True)
        ]
        return float(value), np.array(gradient), hessian

    return compute_derivatives


@pytest.fixture(scope="session")
def assert_derivatives_close():
    """Compare each entry in relative terms, so that 1e-18 cannot pass as noise or as 0.

    An exact 0 has no relative error, so there are absolute floors: rounding error for a value of 0,
    and its square for a derivative. A Hessian entry may also differ by the rounding error of the
    smaller of its two gradient entries.
    """

    def assert_close(actual, expected, rtol, note=""):
        abs_gradient = np.abs(expected[1])
        value_floor = 1e-14 if abs(expected[0]) < 1e-90 else 0
        floors = (value_floor, 1e-32, 1e-32 + 1e-13 * np.minimum.outer(abs_gradient, abs_gradient))
        for order, (actual_term, expected_term, floor) in enumerate(
            zip(actual, expected, floors, strict=True)
        ):
            is_close = np.abs(actual_term - expected_term) <= rtol * np.abs(expected_term) + floor
            assert np.all(is_close), (
                f"{note}: derivative {order} is {actual_term}, not {expected_term}"
            )

    return assert_close
