"""Optimisers with a non-standard `update` signature match their documented training loop."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxml

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")

RESPONSE = np.array([1.0, 2.0, 6.0])
MODEL = jaxml.Model(lambda params, y: -((y - params["mu"]) ** 2) / 2, {"mu": 0.0})
STEP_COUNT = 6


def fit_mean_trajectory(optimizer, start=1.0):
    options = {"init": {"mu": start}, "max_steps": STEP_COUNT, "trace": True}
    return jaxml.fit(MODEL, RESPONSE, optimizer=optimizer, **options).trace.params["mu"]


def compute_lookahead_trajectory(rate, sync_period, slow_step_size):
    """The gradient of the mean loss is mu - 3."""
    trajectory = [1.0]
    slow = 1.0
    for step in range(1, STEP_COUNT + 1):
        fast = trajectory[-1] - rate * (trajectory[-1] - 3)
        if step % sync_period == 0:
            slow += slow_step_size * (fast - slow)
            fast = slow
        trajectory.append(fast)
    return trajectory


LOOKAHEAD = optax.lookahead(optax.sgd(0.2), 3, 0.5)


@pytest.mark.parametrize(
    "optimizer",
    # The curvature is 1, so whitening only rescales the loss and the parameter consistently.
    [LOOKAHEAD, optax.chain(optax.clip(9.0), LOOKAHEAD), jaxml.whitened(LOOKAHEAD)],
    ids=["alone", "in chain", "whitened"],
)
def test_lookahead_reports_fast_parameters(optimizer, caplog):
    assert_allclose(fit_mean_trajectory(optimizer), compute_lookahead_trajectory(0.2, 3, 0.5))
    assert not caplog.records


def test_lookahead_in_solve():
    options = {"init": {"mu": 1.0}, "max_steps": STEP_COUNT}
    solution = jaxml.solve(MODEL, RESPONSE, optimizer=LOOKAHEAD, **options)
    assert_allclose(solution.params["mu"], compute_lookahead_trajectory(0.2, 3, 0.5)[-1])


@pytest.mark.parametrize("opaque_mode", [False, True])
def test_sam_steps_along_gradient_at_adversarial_point(opaque_mode):
    sam = optax.contrib.sam(optax.sgd(0.2), optax.sgd(0.5), opaque_mode=opaque_mode)
    trajectory = fit_mean_trajectory(optax.chain(optax.clip(9.0), sam))
    # Outside opaque mode, every second point is an adversarial one.
    trajectory = trajectory if opaque_mode else trajectory[::2]
    assert_allclose(trajectory, 3 - 2 * (1 - 0.2 * 1.5) ** np.arange(len(trajectory)))


def test_sophia_receives_loss_function():
    sophia = optax.contrib.sophia(0.2, b2=0.5, gamma=4.0)

    def compute_loss(params):
        return ((RESPONSE - params["mu"]) ** 2).mean() / 2

    def take_step(carry, _):
        params, state = carry
        gradient = jax.grad(compute_loss)(params)
        updates, state = sophia.update(gradient, state, params, obj_fn=compute_loss)
        return (optax.apply_updates(params, updates), state), params["mu"]

    start = {"mu": np.float64(1)}
    expected = jax.lax.scan(take_step, (start, sophia.init(start)), length=STEP_COUNT + 1)[1]
    assert_allclose(fit_mean_trajectory(sophia), expected)


def test_multi_steps_forwards_loss():
    """The Polyak step to the minimum of a quadratic halves the distance."""
    polyak = optax.polyak_sgd(9.0, f_min=RESPONSE.var() / 2)
    trajectory = fit_mean_trajectory(optax.MultiSteps(polyak, 2))
    assert_allclose(trajectory, 3 - 2 * 0.5 ** (np.arange(STEP_COUNT + 1) // 2))


def test_state_whose_dtype_is_promoted_by_first_step():
    def compute_update(gradient, velocity, params=None):
        velocity = velocity / 2 + gradient["mu"]
        return {"mu": -0.1 * velocity}, velocity

    expected = [1.0, 1.2]
    while len(expected) <= STEP_COUNT:
        expected.append(expected[-1] + (expected[-1] - expected[-2]) / 2 - 0.1 * (expected[-1] - 3))
    momentum = optax.GradientTransformation(lambda _: np.float32(0), compute_update)
    assert_allclose(fit_mean_trajectory(momentum), expected)


def test_state_that_changes_structure_raises():
    optimizer = optax.chain(optax.sgd(0.1), optax.monitor({"norm": optax.tree.norm}))
    with pytest.raises(ValueError, match="changes the structure of its state"):
        fit_mean_trajectory(optimizer)


def test_step_with_extra_axis_is_reshaped():
    optimizer = optax.stateless(lambda gradient, _: {"mu": -0.5 * gradient["mu"][None]})
    assert_allclose(fit_mean_trajectory(optimizer), 3 - 2 * 0.5 ** np.arange(STEP_COUNT + 1))


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, jaxml.whitened])
def test_optimiser_for_per_row_gradients_raises(wrap):
    model = jaxml.Model(lambda params, y: -((y - params["mu"]) ** 2).sum(), {"mu": np.zeros(2)})
    with pytest.raises(ValueError, match=r"(?s)update of shape \(\).*dpsgd"):
        jaxml.fit(model, RESPONSE, optimizer=wrap(optax.contrib.dpsgd(0.1, 1.0, 0.1, key=0)))
