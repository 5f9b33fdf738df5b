"""The peers that run in jaxml's environment: the implementations that a user would otherwise call.

Each `fit_*` function takes NumPy input and returns `FitResult`.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from peer_results import FitResult, add_intercept, compute_logistic_se
from scipy import optimize, special


def fit_batched_newton(X: Any, y: Any, xp: Any = np, sigmoid: Any = special.expit) -> FitResult:
    """Fit a batch of logistic regressions by Newton's method, with no line search or diagnosis.

    `X` has shape (members, rows, columns). `xp` is the array library, NumPy or PyTorch.
    """
    design = xp.concatenate([xp.ones_like(X[..., :1]), X], axis=-1)
    coef = xp.zeros_like(design[:, 0])
    for _ in range(25):
        p = sigmoid((design @ coef[..., None])[..., 0])
        information = (design * (p * (1 - p))[..., None]).mT @ design
        step = xp.linalg.solve(information, design.mT @ (y - p)[..., None])[..., 0]
        coef += step
        if abs(step).max() < 1e-5:
            break
    return coef, xp.linalg.inv(information).diagonal(0, 1, 2) ** 0.5


def fit_torch_newton(X: Any, y: Any) -> FitResult:
    """Fit on the kind of device that JAX uses. JAX arrays are shared with PyTorch, not copied."""
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    X = torch.from_dlpack(X).to(device)
    y = torch.from_dlpack(y).to(device)
    coef, se = fit_batched_newton(X, y, torch, torch.sigmoid)
    return coef.cpu().numpy(), se.cpu().numpy()


@jax.jit
@jax.vmap
def _run_lbfgs(X: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    def compute_loss(coef: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(coef[0] + X @ coef[1:], y).mean()

    def take_step(carry: Any) -> Any:
        coef, state = carry
        loss, gradient = optax.value_and_grad_from_state(compute_loss)(coef, state=state)
        update, state = optimiser.update(
            gradient, state, coef, value=loss, grad=gradient, value_fn=compute_loss
        )
        return coef + update, state

    def should_continue(carry: Any) -> jax.Array:
        _, state = carry
        step_count = optax.tree.get(state, "count")
        gradient = optax.tree.get(state, "grad")
        return (step_count == 0) | ((step_count < 100) & (jnp.linalg.norm(gradient) > 1e-6))

    optimiser = optax.lbfgs()
    initial_coef = jnp.zeros(X.shape[1] + 1)
    initial_carry = (initial_coef, optimiser.init(initial_coef))
    coef, _ = jax.lax.while_loop(should_continue, take_step, initial_carry)
    return coef, jnp.sqrt(jnp.diag(jnp.linalg.inv(len(y) * jax.hessian(compute_loss)(coef))))


def fit_vmapped_lbfgs(X: Any, y: Any) -> FitResult:
    coef, se = _run_lbfgs(X, y)
    return np.asarray(coef), np.asarray(se)


def fit_statsmodels_logit(X: np.ndarray, y: np.ndarray) -> FitResult:
    from statsmodels.discrete.discrete_model import Logit

    result = Logit(y, add_intercept(X)).fit(disp=0)
    return result.params, result.bse


def fit_statsmodels_loop(datasets: Iterable[tuple[np.ndarray, np.ndarray]]) -> FitResult:
    """Fit a logistic regression to each `(X, y)` in `datasets`, and stack the results."""
    coef, se = zip(*(fit_statsmodels_logit(X, y) for X, y in datasets), strict=True)
    return np.array(coef), np.array(se)


def fit_sklearn_logistic(
    X: Any, y: np.ndarray, solver: str, tol: float, alpha: float = 0
) -> FitResult:
    """Fit with L2 penalty strength `alpha`. A penalised fit has no standard errors."""
    from sklearn.linear_model import LogisticRegression

    result = LogisticRegression(alpha=alpha, solver=solver, tol=tol, max_iter=5000).fit(X, y)
    coef = np.r_[result.intercept_, result.coef_[0]]
    return coef, compute_logistic_se(X, coef) if alpha == 0 else None


def fit_sklearn_softmax(X: Any, y: np.ndarray, solver: str, tol: float) -> FitResult:
    """Return the coefficients relative to the first class, of shape (columns, classes - 1)."""
    from sklearn.linear_model import LogisticRegression

    coef = LogisticRegression(solver=solver, tol=tol, max_iter=5000).fit(X, y).coef_
    return (coef[1:] - coef[0]).T, None


def fit_statsmodels_median(X: np.ndarray, y: np.ndarray) -> FitResult:
    from statsmodels.regression.quantile_regression import QuantReg

    return QuantReg(y, add_intercept(X)).fit().params, None


def fit_scipy_mixture(y: np.ndarray, initial_values: list[float]) -> FitResult:
    """Fit a mixture of two Gaussians by BFGS with an analytic gradient.

    `initial_values` and the result are in the order w, mu1, s1, mu2, s2: the weight of the first
    component, then the mean and standard deviation of each. The standard errors come from finite
    differences of the gradient.
    """

    def compute_loss_and_gradient(position: np.ndarray) -> tuple[float, np.ndarray]:
        w = special.expit(position[0])
        s1 = np.exp(position[2])
        s2 = np.exp(position[4])
        z1 = (y - position[1]) / s1
        z2 = (y - position[3]) / s2
        z1_squared = z1 * z1
        z2_squared = z2 * z2
        weighted_density1 = w / s1 * np.exp(-0.5 * z1_squared)
        density = weighted_density1 + (1 - w) / s2 * np.exp(-0.5 * z2_squared)
        responsibility1 = weighted_density1 / density
        responsibility2 = 1 - responsibility1
        expected_count1 = responsibility1.sum()
        score = [
            expected_count1 - len(y) * w,
            responsibility1 @ z1 / s1,
            responsibility1 @ z1_squared - expected_count1,
            responsibility2 @ z2 / s2,
            responsibility2 @ z2_squared - len(y) + expected_count1,
        ]
        return -np.log(density).mean(), -np.array(score) / len(y)

    def compute_gradient(position: np.ndarray) -> np.ndarray:
        return compute_loss_and_gradient(position)[1]

    w, mu1, s1, mu2, s2 = initial_values
    initial_position = [special.logit(w), mu1, np.log(s1), mu2, np.log(s2)]
    solution = optimize.minimize(
        compute_loss_and_gradient,
        initial_position,
        jac=True,
        method="BFGS",
        tol=3e-3 / len(y) ** 0.5,
    ).x
    logit_w, mu1, log_s1, mu2, log_s2 = solution
    estimates = np.array([special.expit(logit_w), mu1, np.exp(log_s1), mu2, np.exp(log_s2)])
    jacobian_diagonal = [estimates[0] * (1 - estimates[0]), 1, estimates[2], 1, estimates[4]]
    information = len(y) * optimize.approx_fprime(solution, compute_gradient, 1e-6)
    return estimates, np.sqrt(np.diag(np.linalg.inv(information))) * jacobian_diagonal
