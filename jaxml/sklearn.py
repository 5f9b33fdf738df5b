"""scikit-learn estimators that wrap jaxml's models. They require the `sklearn` extra.

Each estimator validates its input with scikit-learn and fits with jaxml. Predictions use
`Fit.point`, so they are finite for collinear or separated data too. An argument `X` is an array, a
`scipy.sparse` matrix or a data frame, of shape (rows, features).
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax

from jaxml.data import checks
from jaxml.data.alignment import check_row_alignment
from jaxml.data.columns import Kind, convert_to_numeric
from jaxml.data.conversion import replace_masked_with_nan
from jaxml.estimation.fit import fit, fit_without_warning
from jaxml.estimation.options import FitOptions
from jaxml.models.combinators.regression import regression
from jaxml.models.description import Dispersion
from jaxml.models.families.bernoulli import bernoulli
from jaxml.models.families.categorical import categorical
from jaxml.models.families.gaussian import gaussian
from jaxml.models.model import Model
from jaxml.naive_bayes import naive_bayes
from jaxml.objectives.l1 import compute_reference_coefficients
from jaxml.penalties.elastic_net import ElasticNet, l1, l2
from jaxml.results.fit import Fit, drop_data
from jaxml.runtime.arrays import Array, FloatArray

checks.import_optional_dependency("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import compute_class_weight, multiclass, validation  # noqa: E402

__all__ = ["LogisticRegression", "MultinomialNB", "Regressor"]


_MAX_DISPERSION_ITERATIONS = 100
_DISPERSION_RTOL = 1e-7


class _Estimator:
    """The input validation, scoring and pickling that all the estimators share."""

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, which has the estimates but no training data."""
        state = dict(super().__getstate__())  # type: ignore[call-overload]
        return state | {"result_": drop_data(state["result_"])} if "result_" in state else state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.sparse = True
        return tags

    def _validate_inputs(self, *data: Any, **options: Any) -> Any:
        return validation.validate_data(
            self, *map(replace_masked_with_nan, data), accept_sparse="csr", **options
        )

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Score the predictions for `X` against `y`.

        Args:
            X: The features, of shape (rows, features).
            y: The true response of each row.
            sample_weight: One weight per row. Defaults to equal weights.

        Returns:
            The accuracy of a classifier, or the R² of a regressor.

        Raises:
            ValueError: If the estimator is not fitted, the input is invalid, or the arguments have
                the same index in different orders.
        """
        check_row_alignment(X=X, y=y, sample_weight=sample_weight)
        return super().score(X, y, sample_weight)  # type: ignore[misc]

    def _validate_prediction_input(self, X: Any) -> Array:
        validation.check_is_fitted(self)
        return self._validate_inputs(X, reset=False)


class _Classifier(_Estimator, ClassifierMixin, BaseEstimator):
    """The base of the classifiers, which must define `predict_proba`."""

    def predict(self, X: Any) -> np.ndarray:
        """Predict the most probable class of each row.

        Args:
            X: The features, of shape (rows, features).

        Returns:
            An array of shape (rows,), with elements of `classes_`.

        Raises:
            ValueError: If the estimator is not fitted, or `X` is invalid.
        """
        class_indices = self.predict_proba(X).argmax(1)
        return self.classes_[class_indices]

    def _encode_training_data(self, X: Any, y: Any, sample_weight: Any) -> tuple[Array, Array]:
        """Set `classes_`, and return the validated `X` and the class index of each row.

        `classes_` is always sorted, because scikit-learn's scorers require that.
        """
        check_row_alignment(X=X, y=y, sample_weight=sample_weight)
        X, y = self._validate_inputs(X, y)
        multiclass.check_classification_targets(y)
        self.classes_, class_indices = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y must have two or more classes, but has one class: {y[0]}")
        return X, class_indices


class LogisticRegression(_Classifier):
    """Logistic regression for two classes, and softmax regression for more.

    Args:
        C: The inverse strength of the penalty, as in scikit-learn. `math.inf` disables the penalty.
        alpha: The strength of the penalty, 1 / C, as an alternative to `C`.
        l1_ratio: The fraction of the strength that is `l1`. The rest is `l2`.
        fit_intercept: Whether to add an intercept, which is never penalised.
        class_weight: A multiplier for the row weights of each class, by label; or "balanced", which
            gives every class the same total weight.

    Attributes:
        classes_: The sorted class labels.
        coef_: Shape (1, features) for two classes, and (classes, features) for more. In the second
            case each column sums to zero unless `l1_ratio` is positive.
        intercept_: One entry for each row of `coef_`.
        n_iter_: The number of solver steps, with shape (1,).
        result_: The `Fit`, whose response is the index of each row's class in `classes_`.
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        alpha: float | None = None,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
    ) -> None:
        self.l1_ratio = l1_ratio
        self.class_weight = class_weight
        self.C = C
        self.alpha = alpha
        self.fit_intercept = fit_intercept

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model, and emit a `FitWarning` unless the status is `CONVERGED`.

        Args:
            X: The features, of shape (rows, features).
            y: The class label of each row.
            sample_weight: One non-negative weight per row. Defaults to 1.

        Returns:
            This estimator.

        Raises:
            ValueError: If a hyperparameter is out of range, both `C` and `alpha` are set, the input
                is invalid, or `y` has only one class.
        """
        penalty = _build_penalty(_get_strength(self.C, self.alpha, default_c=1.0), self.l1_ratio)
        X, class_indices = self._encode_training_data(X, y, sample_weight)
        family = bernoulli if len(self.classes_) == 2 else categorical
        model = regression(family, intercept=self.fit_intercept)
        weights = self._compute_row_weights(class_indices, sample_weight)
        self.result_ = fit(model, X, class_indices, weights=weights, penalty=penalty)
        self.n_iter_ = np.array([self.result_.n_steps])
        coef = self.result_.point["coef"]
        intercept = self.result_.point.get("intercept", np.zeros(coef.shape[1:]))
        if family is bernoulli:
            self.coef_ = coef[None]
            self.intercept_ = np.atleast_1d(intercept)
        else:
            self.coef_ = _expand_contrasts(coef, penalty).T
            self.intercept_ = _expand_contrasts(intercept[None], None)[0]
        return self

    def decision_function(self, X: Any) -> FloatArray:
        """Compute the linear predictors.

        Args:
            X: The features, of shape (rows, features).

        Returns:
            For two classes, the log-odds of the second, of shape (rows,). For more, the logits, of
            shape (rows, classes).

        Raises:
            ValueError: If the estimator is not fitted, or `X` is invalid.
        """
        logits = self._validate_prediction_input(X) @ self.coef_.T + self.intercept_
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def predict_log_proba(self, X: Any) -> FloatArray:
        """Compute the logarithm of `predict_proba`, which is finite even where that underflows.

        Args:
            X: The features, of shape (rows, features).

        Returns:
            Shape (rows, classes), in the order of `classes_`.

        Raises:
            ValueError: If the estimator is not fitted, or `X` is invalid.
        """
        logits = self.decision_function(X)
        if logits.ndim == 1:
            return -np.logaddexp(0, np.column_stack([logits, -logits]))
        return log_softmax(logits, axis=1)

    def predict_proba(self, X: Any) -> FloatArray:
        """Compute the probability of each class.

        Args:
            X: The features, of shape (rows, features).

        Returns:
            Shape (rows, classes), in the order of `classes_`.

        Raises:
            ValueError: If the estimator is not fitted, or `X` is invalid.
        """
        return np.exp(self.predict_log_proba(X))

    def _compute_row_weights(self, class_indices: Array, sample_weight: Any) -> Array | None:
        """Return the product of `sample_weight` and `class_weight`, or None if both are None."""
        if self.class_weight is None:
            return _convert_weights(sample_weight)
        row_count = len(class_indices)
        if sample_weight is None:
            weights = np.ones(row_count)
        else:
            weights = checks.validate_weights(sample_weight, row_count)
        if self.class_weight == "balanced":
            class_totals = np.bincount(class_indices, weights)
            divisors = np.where(class_totals > 0, class_totals, 1)
            return weights * class_totals.mean() / divisors[class_indices]
        factors = compute_class_weight(self.class_weight, classes=self.classes_, y=self.classes_)
        return weights * factors[class_indices]


class MultinomialNB(_Classifier):
    """Multinomial naive Bayes for word counts, estimated in closed form.

    Args:
        alpha: The pseudocount that is added to every word in every class.

    Attributes:
        classes_: The sorted class labels.
        model_: The model `jaxml.naive_bayes(alpha)`.
        params_: `class_probs` and `word_probs`, as the methods of `model_` take them.
        class_log_prior_: The logarithm of `class_probs`.
        feature_log_prob_: The logarithm of `word_probs`.
    """

    def __init__(self, *, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        # scikit-learn's checks score every classifier on Gaussian blobs, which are not counts.
        tags.classifier_tags.poor_score = True
        return tags

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Estimate the class and word probabilities.

        Args:
            X: The word counts, of shape (rows, words).
            y: The class label of each row.
            sample_weight: One non-negative weight per row. Defaults to 1.

        Returns:
            This estimator.

        Raises:
            ValueError: If `alpha` or a count is negative, the input is invalid, or `y` has only one
                class.
        """
        X, class_indices = self._encode_training_data(X, y, sample_weight)
        validation.check_non_negative(X, "MultinomialNB")
        self.model_ = naive_bayes(self.alpha)
        self.params_ = self.model_.closed_form(X, class_indices, weights=sample_weight)
        with np.errstate(divide="ignore"):
            self.class_log_prior_ = np.log(self.params_["class_probs"])
            self.feature_log_prob_ = np.log(self.params_["word_probs"])
        return self

    def predict_proba(self, X: Any) -> FloatArray:
        """Compute the posterior probability of each class.

        Args:
            X: The word counts, of shape (rows, words).

        Returns:
            Shape (rows, classes), in the order of `classes_`.

        Raises:
            ValueError: If the estimator is not fitted, or `X` is invalid.
        """
        X = self._validate_prediction_input(X)
        return self.model_.predict(self.params_, X)

    def predict_log_proba(self, X: Any) -> FloatArray:
        """Compute the logarithm of `predict_proba`, which is finite even where that underflows.

        Args:
            X: The word counts, of shape (rows, words).

        Returns:
            Shape (rows, classes), in the order of `classes_`.

        Raises:
            ValueError: If the estimator is not fitted, or `X` is invalid.
        """
        X = self._validate_prediction_input(X)
        joint_log_probs = self.model_.log_prob_given_class(self.params_, X) + self.class_log_prior_
        # With alpha = 0, a document can have probability 0 in every class.
        impossible_mask = np.isinf(joint_log_probs).all(1)
        if impossible_mask.any():
            with np.errstate(divide="ignore"):
                posterior = self.model_.predict(self.params_, X[impossible_mask])
                joint_log_probs[impossible_mask] = np.log(posterior)
        return log_softmax(joint_log_probs, axis=1)


class Regressor(_Estimator, RegressorMixin, BaseEstimator):
    """A `jaxml.regression` of any family whose data are one number per row.

    Args:
        family: A `Model` that defines a mean. Defaults to `jaxml.gaussian`.
        on: The parameter that depends on the features, as for `jaxml.regression`.
        link: The link function, as for `jaxml.regression`.
        C: The inverse strength of a penalty on `coef_`, relative to half the deviance. For a
            Gaussian it is 1 / alpha of scikit-learn's `Ridge`. By default there is no penalty.
        alpha: The strength of the penalty, 1 / C, as an alternative to `C`.
        l1_ratio: The fraction of the strength that is `l1`. The rest is `l2`.
        fit_intercept: Whether to add an intercept.

    Attributes:
        coef_: Shape (features,). For collinear features without a penalty, it is the
            solution of minimum norm.
        intercept_: The intercept, or 0.0 if `fit_intercept` is False.
        n_iter_: The number of solver steps.
        result_: The `Fit`, which has the family's other parameters and the standard errors.
    """

    def __init__(
        self,
        family: Model | None = None,
        *,
        on: str | None = None,
        link: str | None = None,
        C: float = math.inf,
        alpha: float | None = None,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
    ) -> None:
        self.family = family
        self.on = on
        self.link = link
        self.C = C
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model, and emit a `FitWarning` unless the status is `CONVERGED`.

        Args:
            X: The features, of shape (rows, features).
            y: The response of each row.
            sample_weight: One non-negative weight per row. Defaults to 1.

        Returns:
            This estimator.

        Raises:
            ValueError: If `family` is not a model of one number per row with a mean, a
                hyperparameter is invalid, both `C` and `alpha` are set, or the input is invalid.
        """
        family = gaussian if self.family is None else self.family
        model = regression(family, self.on, self.link, self.fit_intercept)
        if len(family.columns) > 1 or family.columns[0].kind in (Kind.CLASS, Kind.VECTOR):
            raise ValueError(f"the data of {family.name} are not one number per row; use jaxml.fit")
        model.require_function("mean", "mean to predict")
        check_row_alignment(X=X, y=y, sample_weight=sample_weight)
        X, y = self._validate_inputs(X, y, y_numeric=True)
        strength = _get_strength(self.C, self.alpha, default_c=math.inf)
        weights = _convert_weights(sample_weight)
        options: FitOptions = {"penalty": _build_penalty(strength, self.l1_ratio)}
        dispersion = model.description.dispersion
        if strength and dispersion and self.on in (None, family.regress_on):
            options = _build_deviance_options(
                model, (X, y), weights, strength, self.l1_ratio, dispersion
            )
        self.result_ = fit(model, X, y, weights=weights, **options)
        self.n_iter_ = int(self.result_.n_steps)
        self._params = self.result_.point if strength else _find_minimum_norm_params(self.result_)
        self.coef_ = self._params["coef"]
        self.intercept_ = self._params.get("intercept", 0.0)
        return self

    def predict(self, X: Any) -> FloatArray:
        """Predict the mean of the response.

        Args:
            X: The features, of shape (rows, features).

        Returns:
            An array of shape (rows,).

        Raises:
            ValueError: If the estimator is not fitted, or `X` is invalid.
        """
        X = self._validate_prediction_input(X)
        return self.result_.model.predict(self._params, X)


def _get_strength(C: float, alpha: float | None, default_c: float) -> float:
    """Return `alpha`, or 1 / `C` if it is None. With `alpha`, `C` must equal `default_c`."""
    if alpha is None and not C > 0:
        raise ValueError(f"C must be positive, not {C}")
    if alpha is not None and default_c != C:
        raise ValueError(f"set C or alpha, which is 1 / C; not both C={C} and alpha={alpha}")
    if alpha is not None and not 0 <= alpha < math.inf:
        raise ValueError(f"alpha must be finite and not negative, not {alpha}")
    return 1 / C if alpha is None else alpha


def _build_penalty(strength: float, l1_ratio: float) -> ElasticNet | None:
    if not 0 <= l1_ratio <= 1:
        raise ValueError(f"l1_ratio must be from 0 to 1, not {l1_ratio}")
    if not strength:
        return None
    l2_penalty = l2((1 - l1_ratio) * strength)
    return l1(l1_ratio * strength) + l2_penalty if l1_ratio else l2_penalty


def _convert_weights(sample_weight: Any) -> Array | None:
    """Convert `sample_weight` to an array, because a pickled fit would retain a series's index."""
    return None if sample_weight is None else convert_to_numeric("sample_weight", sample_weight)


def _find_minimum_norm_params(result: Fit) -> dict[str, Any]:
    """Return the maximiser whose `coef` has the smallest norm, as `LinearRegression` does."""
    solution = result._state.solution
    layout = result._encoder.layout
    null_basis = solution.null_basis[0] * ~layout.link_scale_mask[:, None]
    if not null_basis.any() or (solution.divergence_signs[0] * ~layout.link_scale_mask).any():
        return result.point
    coef_indices = layout.get_parameter_indices("coef").ravel()
    position = solution.position[0]
    null_components = np.linalg.lstsq(null_basis[coef_indices], position[coef_indices])[0]
    position = position - null_basis @ null_components
    return result.point | {
        name: layout.split_position(position)[name][()]
        for name in result.model.predictors[0].parameter_names
    }


def _build_deviance_options(
    model: Model,
    data: tuple[Array, Array],
    weights: Array | None,
    strength: float,
    l1_ratio: float,
    dispersion: Dispersion,
) -> FitOptions:
    """Return fit options that make `strength` relative to half the deviance.

    The options fix the dispersion at its estimate and divide the penalty by it. The dispersion and
    the coefficients are fitted alternately. Except for a Student t, the coefficients do not depend
    on the dispersion, so the second fit of the coefficients only confirms the first.
    """
    name, power = dispersion
    coef = np.zeros(data[0].shape[1])
    dispersion_value = 1.0
    for iteration in range(_MAX_DISPERSION_ITERATIONS):
        previous_value = dispersion_value
        dispersion_fit = fit_without_warning(model, data, weights, {"fixed": {"coef": coef}})
        # A constant response has no positive estimate, and any value gives the same coefficients.
        if 0 < dispersion_fit.params[name] < math.inf:
            dispersion_value = dispersion_fit.params[name]
        options: FitOptions = {
            "fixed": {name: dispersion_value},
            "penalty": _build_penalty(strength / dispersion_value**power, l1_ratio),
        }
        if iteration and math.isclose(dispersion_value, previous_value, rel_tol=_DISPERSION_RTOL):
            break
        coef = fit_without_warning(model, data, weights, options).point["coef"]
    return options


def _expand_contrasts(contrasts: Array, penalty: ElasticNet | None) -> Array:
    """Convert contrasts with the first class to one coefficient per class.

    Args:
        contrasts: Shape (features, classes - 1).
        penalty: Each row is shifted by the constant that minimises this penalty. Without an `l1`
            term, each row then sums to zero.

    Returns:
        Shape (features, classes).
    """
    ones = np.ones(len(contrasts))
    weights = (0 * ones, ones) if penalty is None else (penalty.l1 * ones, penalty.l2 * ones)
    reference_coefficients = compute_reference_coefficients(contrasts, *weights)
    return np.insert(contrasts, 0, 0, axis=1) + reference_coefficients[:, None]
