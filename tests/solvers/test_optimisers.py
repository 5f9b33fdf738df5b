"""A user's optax optimiser takes the same steps as a hand-written training loop."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxml
from jaxml import FitWarning, Status

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")

Y = np.random.default_rng(1).normal(3, 2, 40)
START = {"mu": 0.5, "sigma": 1.5}


def run_reference_loop(loss, params, optimizer, step_count):
    """Return every iterate of a plain optax loop, including the initial `params`."""
    optimizer = optax.with_extra_args_support(optimizer)

    def take_step(carry, _):
        params, state = carry
        value, grad = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=loss
        )
        return (optax.apply_updates(params, updates), state), params

    run = jax.jit(
        lambda params: jax.lax.scan(
            take_step, (params, optimizer.init(params)), length=step_count + 1
        )[1]
    )
    return jax.device_get(run(params))


def compute_gaussian_loss(unconstrained):
    return -jax.scipy.stats.norm.logpdf(
        Y, unconstrained["mu"], jnp.exp(unconstrained["sigma"])
    ).mean()


def run_gaussian_sgd(y, learning_rate, step_count):
    """Return a row of mu, sigma and the gradient norm for each iterate."""
    mu = START["mu"]
    log_sigma = np.log(START["sigma"])
    trajectory = []
    for _ in range(step_count + 1):
        z = (y - mu) / np.exp(log_sigma)
        gradient = z.mean() / np.exp(log_sigma), (z**2).mean() - 1
        trajectory.append((mu, np.exp(log_sigma), np.hypot(*gradient)))
        mu = mu + learning_rate * gradient[0]
        log_sigma = log_sigma + learning_rate * gradient[1]
    return np.array(trajectory)


def run_logistic_sgd(X, y, step_count, weights=None, strength=0.0, update_mask=(1, 1, 1)):
    """Return the intercept and coefficients after SGD from zero with a learning rate of 0.5."""
    design = np.column_stack([np.ones(len(X)), X])
    beta = np.zeros(3)
    weights = np.ones(len(y)) if weights is None else weights
    for _ in range(step_count):
        score = design.T @ (weights * (y - 1 / (1 + np.exp(-design @ beta))))
        beta += 0.5 * (score - strength * beta * [0, 1, 1]) / weights.sum() * update_mask
    return beta


def flatten_params(params):
    return np.hstack(list(params.values()))


def test_sgd_trace_matches_closed_form():
    fit = jaxml.fit(jaxml.gaussian, Y, init=START, optimizer=optax.sgd(0.1), max_steps=30, trace=1)
    mu, sigma, grad_norm = run_gaussian_sgd(Y, 0.1, 30).T
    assert_allclose([*fit.trace.params.values(), fit.trace.grad_norm], [mu, sigma, grad_norm])
    assert_allclose(fit.trace.loglik, jax.scipy.stats.norm.logpdf(Y[:, None], mu, sigma).sum(0))
    assert_allclose([*fit.params.values(), fit.loglik], [mu[-1], sigma[-1], fit.trace.loglik[-1]])
    assert (fit.n_steps, fit.status) == (30, Status.NOT_CONVERGED)


@pytest.mark.parametrize(
    ("optimizer", "step_count"),
    [
        (optax.adamw(optax.cosine_decay_schedule(0.1, 40), weight_decay=0.3), 40),
        (
            optax.chain(
                optax.masked(optax.scale(3.0), {"mu": True, "sigma": False}),
                optax.multi_transform(
                    {"a": optax.sgd(0.05, 0.9), "b": optax.rmsprop(0.01)}, {"mu": "a", "sigma": "b"}
                ),
            ),
            40,
        ),
        (optax.lbfgs(), 5),
    ],
    ids=["adamw on a schedule", "by name", "lbfgs"],
)
def test_iterates_match_reference_loop(optimizer, step_count):
    fit = jaxml.fit(
        jaxml.gaussian, Y, init=START, optimizer=optimizer, max_steps=step_count, trace=True
    )
    trajectory = run_reference_loop(
        compute_gaussian_loss, {"mu": 0.5, "sigma": np.log(1.5)}, optimizer, step_count
    )
    assert_allclose(fit.trace.params["mu"], trajectory["mu"], rtol=1e-9)
    assert_allclose(fit.trace.params["sigma"], np.exp(trajectory["sigma"]), rtol=1e-9)


def test_converges_with_standard_errors_and_does_not_start_at_maximum():
    fit = jaxml.fit(jaxml.gaussian, Y, optimizer=optax.sgd(0.1), trace=True)
    assert fit.converged and fit.n_steps < 3000
    assert_allclose(flatten_params(fit.params), [Y.mean(), Y.std()], rtol=1e-5)
    assert_allclose(flatten_params(fit.se), Y.std() / np.sqrt([40, 80]), rtol=1e-5)
    zero_rate_fit = jaxml.fit(jaxml.gaussian, Y, optimizer=optax.sgd(0.0), max_steps=50, trace=True)
    assert (zero_rate_fit.params, zero_rate_fit.status) == (
        {"mu": 0, "sigma": 1},
        Status.NOT_CONVERGED,
    )


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, jaxml.whitened])
def test_weight_decay_shrinks_towards_zero(wrap):
    optimizer = wrap(optax.chain(optax.add_decayed_weights(0.25), optax.sgd(0.5)))
    fit = jaxml.fit(jaxml.gaussian, Y, fixed={"sigma": 1}, optimizer=optimizer, max_steps=100)
    if wrap is jaxml.whitened:
        assert 0.5 * Y.mean() < fit.params["mu"] < 0.95 * Y.mean()
    else:
        assert fit.params["mu"] == pytest.approx(Y.mean() / 1.25)
    assert (fit.params["sigma"], fit.status) == (1, Status.NOT_CONVERGED)


def test_whitened_is_suggested_on_raw_data_and_works(rng):
    y = rng.normal(5000, 800, 40)
    with pytest.warns(FitWarning, match="whitened"):
        jaxml.fit(jaxml.gaussian, y, optimizer=optax.adam(0.05), max_steps=200)
    fit = jaxml.fit(jaxml.gaussian, y, optimizer=jaxml.whitened(optax.adam(0.05)))
    assert fit.converged
    assert_allclose(flatten_params(fit.params), [y.mean(), y.std()], rtol=1e-5)
    short_fit = jaxml.fit(jaxml.gaussian, Y, init=START, optimizer=optax.adam(0.05), max_steps=20)
    assert "whitened" not in short_fit.message


def test_new_learning_rate_does_not_recompile(compilations):
    def compute_first_step(learning_rate):
        fit = jaxml.fit(
            jaxml.gaussian, Y, init=START, optimizer=optax.adam(learning_rate), max_steps=1
        )
        return fit.params["mu"] - START["mu"]

    compute_first_step(0.05)
    compilations.clear()
    assert compute_first_step(0.02) == pytest.approx(0.02)
    assert not compilations


def test_diverging_optimiser_returns_last_finite_point():
    model = jaxml.Model(lambda params, y: -((y - params["mu"]) ** 2) / 2, {"mu": 0.0})
    with pytest.warns(FitWarning, match="diverged.*Lower the learning rate"):
        fit = jaxml.fit(model, Y, optimizer=optax.sgd(11.0), trace=True)
    # The distance to the mean grows tenfold at each step, until its square overflows.
    assert 150 < fit.n_steps < 155
    assert fit.point["mu"] == pytest.approx(Y.mean() * (1 - (-10.0) ** fit.n_steps))
    assert np.isfinite(fit.trace.loglik).all() and fit.trace.loglik[-1] == fit.loglik


def test_diverging_minibatches_return_finite_point():
    model = jaxml.Model(lambda params, y: -((y - params["mu"]) ** 2) / 2, {"mu": 0.0})
    with pytest.warns(FitWarning, match="diverged"):
        fit = jaxml.fit(model, Y, optimizer=optax.sgd(11.0), batch_size=8)
    assert 150 < fit.n_steps < 155
    assert fit.loglik == pytest.approx(-((Y - fit.point["mu"]) ** 2 / 2).sum())


def test_scale_overflow_and_decreasing_loglik_are_reported_as_divergence():
    fit = jaxml.fit(jaxml.gaussian, 1000 * Y, optimizer=optax.sgd(0.1), trace=True)
    assert fit.point == {"mu": 0, "sigma": 1} and "diverged" in fit.message
    fit = jaxml.fit(jaxml.gaussian, Y, init=START, optimizer=optax.sgd(30.0), max_steps=1, trace=1)
    assert fit.loglik < fit.trace.loglik[0] and "Lower the learning rate" in fit.message


def test_weights_penalties_fixed_entries_sparse_data_and_float32(binary, rng):
    X, y = binary
    weights = rng.integers(0, 4, 120)

    def fit_params(X, **options):
        fit = jaxml.fit(jaxml.logistic, X, y, optimizer=optax.sgd(0.5), max_steps=9, **options)
        return flatten_params(fit.params)

    options = {"weights": weights, "penalty": jaxml.l2(7.0), "fixed": {"coef": [None, 0.0]}}
    expected = run_logistic_sgd(X, y, 9, weights, 7.0, (1, 1, 0))
    assert_allclose(fit_params(X, **options), expected)
    assert_allclose(fit_params(sparse.csr_array(X), **options), expected)
    assert_allclose(fit_params(X, dtype="float32"), run_logistic_sgd(X, y, 9), rtol=1e-5)


def test_weight_decay_does_not_change_fixed_entries(binary):
    optimizer = optax.adamw(0.1, weight_decay=0.5)
    fixed = {"coef": [None, 2.0], "intercept": 1}
    fit = jaxml.fit(jaxml.logistic, *binary, optimizer=optimizer, fixed=fixed, max_steps=20)
    assert (fit.params["intercept"], fit.params["coef"][1]) == (1, 2)
    assert fit.params["coef"][0] > 0.1


def test_batch_and_group_members_are_optimised_independently():
    options = {"init": START, "optimizer": optax.sgd(0.1), "max_steps": 20, "trace": True}
    batch = jaxml.fit_batch(jaxml.gaussian, np.stack([Y, Y / 2, Y + np.nan]), **options)
    assert batch.status[2] == Status.INVALID_DATA
    groups = jaxml.fit_groups(jaxml.gaussian, Y, groups=["b"] * 23 + ["a"] * 17, **options)
    for fit, y in (batch.member(1), Y / 2), (groups.member("a"), Y[23:]):
        mu, sigma, grad_norm = run_gaussian_sgd(y, 0.1, 20).T
        assert_allclose([*fit.trace.params.values(), fit.trace.grad_norm], [mu, sigma, grad_norm])
        assert_allclose(flatten_params(fit.params), [mu[-1], sigma[-1]])


def test_study_accepts_optimiser():
    """With a learning rate of 1, SGD reaches a unit normal's mean in one step."""
    options = {"n": 20, "reps": 16, "fixed": {"sigma": 1}}
    truth = {"mu": 3.0, "sigma": 1.0}
    newton = jaxml.study(jaxml.gaussian, truth, **options)
    sgd = jaxml.study(jaxml.gaussian, truth, optimizer=optax.sgd(1.0), **options)
    assert_allclose(sgd.estimates["mu"], newton.estimates["mu"])


def test_formula_accepts_optimiser_and_passes_term_names_to_callback(binary):
    X, y = binary
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": y})
    calls = []
    options = {
        "optimizer": optax.sgd(0.5),
        "max_steps": 9,
        "callback": lambda *arguments: calls.append(arguments),
    }
    fit = jaxml.fit_formula(jaxml.logistic, "y ~ a + b", frame, **options)
    assert_allclose(flatten_params(fit.params), run_logistic_sgd(X, y, 9))
    assert calls[-1] == (9, pytest.approx(fit.loglik), pytest.approx(fit.params))


@pytest.mark.parametrize(("optimizer", "stop_step"), [(None, 2), (optax.sgd(0.001), 150)])
def test_callback_stops_solver(optimizer, stop_step):
    calls = []

    def callback(step, loglik, params):
        calls.append((step, loglik, params))
        return step >= stop_step

    fit = jaxml.fit(jaxml.gaussian, Y, init=START, optimizer=optimizer, callback=callback)
    step, loglik, params = calls[-1]
    assert stop_step <= step == fit.n_steps < stop_step + 100 and not fit.converged
    assert params == pytest.approx(fit.params)
    assert loglik == pytest.approx(jax.scipy.stats.norm.logpdf(Y, *params.values()).sum())


def test_long_trace_stores_parameters_with_stride(monkeypatch):
    monkeypatch.setattr("jaxml.solvers.monitor._MAX_TRAJECTORY_ELEMENT_COUNT", 20)
    fit = jaxml.fit(jaxml.gaussian, Y, init=START, optimizer=optax.sgd(0.1), max_steps=30, trace=1)
    trajectory = run_gaussian_sgd(Y, 0.1, 30)
    assert_array_equal(fit.trace.steps, range(0, 31, 4))
    assert_allclose(fit.trace.params["mu"], trajectory[::4, 0])
    assert_allclose(fit.trace.grad_norm, trajectory[:, 2])


def test_minibatches_use_each_row_once_per_epoch():
    """With a learning rate of 1 / step, SGD on a squared error computes the running mean."""
    model = jaxml.Model(lambda params, y: -((y - params["mu"]) ** 2) / 2, {"mu": 0.0})
    options = {"optimizer": optax.sgd(lambda step: 1 / (step + 1.0)), "batch_size": 8}

    def fit_minibatches(step_count, seed=0):
        return jaxml.fit(model, Y, max_steps=step_count, seed=seed, **options)

    assert fit_minibatches(5).params["mu"] == pytest.approx(Y.mean())
    assert (
        fit_minibatches(3).params == fit_minibatches(3).params != fit_minibatches(3, seed=1).params
    )
    assert fit_minibatches(3).loglik == pytest.approx(
        -((Y - fit_minibatches(3).params["mu"]) ** 2).sum() / 2
    )


def test_minibatches_apply_weights(rng):
    """The gradient is constant, so an epoch's steps add up to the weighted mean."""
    model = jaxml.Model(lambda params, y: y * params["mu"], {"mu": 0.0})
    weights = rng.integers(0, 5, 40)
    options = {"optimizer": optax.sgd(1 / 5), "batch_size": 8, "max_steps": 5}
    fit = jaxml.fit(model, np.where(weights > 0, Y, 1e300), weights=weights, **options)
    assert fit.params["mu"] == pytest.approx(np.average(Y, weights=weights))


def test_sparse_minibatches_match_dense(binary):
    X, y = binary
    options = {"optimizer": optax.sgd(0.5), "batch_size": 50, "max_steps": 9}
    sparse_fit, dense_fit = (
        jaxml.fit(jaxml.logistic, X, y, **options) for X in (sparse.csr_array(X), X)
    )
    assert_allclose(flatten_params(sparse_fit.params), flatten_params(dense_fit.params))


def test_whitened_must_be_outermost():
    with pytest.raises(ValueError, match="outermost"):
        jaxml.fit(jaxml.gaussian, Y, optimizer=optax.chain(jaxml.whitened(optax.sgd(0.5))))


def test_minibatches_require_optimiser_and_model():
    with pytest.raises(ValueError, match="pass optimizer="):
        jaxml.fit(jaxml.gaussian, Y, batch_size=8)
    with pytest.raises(ValueError, match=r"pass jaxml\.Model"):
        jaxml.fit(
            lambda params, y: params["a"] * y,
            Y,
            init={"a": 0},
            optimizer=optax.sgd(1),
            batch_size=8,
        )


def create_equinox_network():
    return eqx.nn.MLP(2, "scalar", 24, 1, jnp.tanh, key=jax.random.key(0)), lambda net, x: net(x)


def create_flax_network():
    linen = pytest.importorskip("flax.linen")
    net = linen.Sequential([linen.Dense(24), jnp.tanh, linen.Dense(1)])
    params = jax.jit(net.init)(jax.random.key(0), np.zeros(2))
    return jax.tree.map(
        lambda array: np.asarray(array, float), params
    ), lambda params, x: net.apply(params, x)[0]


@pytest.mark.parametrize("create_network", [create_equinox_network, create_flax_network])
def test_network_matches_reference_loop_and_has_short_summary(create_network, binary):
    net, apply_network = create_network()
    X, y = binary

    def log_prob(net, x, y):
        return jax.nn.log_sigmoid((2 * y - 1) * apply_network(net, x))

    arrays, static_fields = eqx.partition(net, eqx.is_array)
    trajectory = run_reference_loop(
        lambda arrays: (
            -jax.vmap(log_prob, (None, 0, 0))(eqx.combine(arrays, static_fields), X, y).mean()
        ),
        arrays,
        optax.adam(0.01),
        50,
    )
    fit = jaxml.fit(jaxml.Model(log_prob, net), X, y, optimizer=optax.adam(0.01), max_steps=50)
    assert jax.tree.structure(fit.point) == jax.tree.structure(net)
    actual_leaves = jax.tree.leaves(eqx.filter(fit.point, eqx.is_array))
    for actual, expected in zip(actual_leaves, jax.tree.leaves(trajectory), strict=True):
        assert_allclose(actual, expected[-1], rtol=1e-7)
    assert "usual for a network" in fit.message and len(fit.message) < 200
    assert len(str(fit).splitlines()) < 25
