"""Exact probability calculations with finite random variables, events and Gaussians.

Every constructor call creates a variable that is independent of all others. A variable that is
computed from others records its dependence on them, so `x + x` is `2 * x`, not a sum of two draws.
"""

from __future__ import annotations

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import Any, NoReturn, Self

__all__ = ["Event", "Gaussian", "RandomVariable"]

# Inputs such as 1/3 are rounded floats, so their sums and products agree only to this tolerance.
_ROUNDING_TOLERANCE = Fraction(1, 10**12)
_MAX_OUTCOME_COUNT = 1_000_000


@dataclass(frozen=True, eq=False, repr=False)
class _Node:
    """A node in the dependency graph of random variables.

    Attributes:
        outcome_function: Maps one value of each parent to pairs of an outcome and an integer
            weight. Returning no pairs excludes that combination of values.
        parents: The nodes that this node depends on.
    """

    outcome_function: Callable[..., Iterable[tuple[Any, int]]]
    parents: tuple[_Node, ...] = ()


def _create_function_node(function: Callable[..., Any], *operands: Any) -> _Node:
    """Return the node of `function(*operands)`, whose operands are variables or constants."""
    parents = tuple(map(_convert_to_node, operands))
    return _Node(lambda *values: [(_to_python_scalar(function(*values)), 1)], parents)


def _convert_to_node(operand: Any) -> _Node:
    if isinstance(operand, Gaussian):
        raise TypeError("a finite random variable cannot be combined with a Gaussian")
    if isinstance(operand, RandomVariable):
        return operand._node
    return _create_source_node([(operand, 1)])


def _create_source_node(weighted_values: Iterable[tuple[Any, int]]) -> _Node:
    """Return a node without parents, from pairs of a value and an integer weight."""
    outcomes = [(_to_python_scalar(value), weight) for value, weight in weighted_values]
    return _Node(lambda: outcomes)


def _to_python_scalar(value: Any) -> Any:
    """Convert an array scalar, because NumPy integers overflow and NumPy Booleans add as `or`."""
    return value.item() if hasattr(value, "item") else value


def _sort_topologically(target: _Node) -> list[_Node]:
    """Return `target` and its ancestors, with every node after its parents."""
    # Use an explicit stack, because a sum of 1,000 variables exceeds Python's recursion limit.
    visited: dict[_Node, None] = {}
    stack = [target]
    while stack:
        unvisited_parents = [parent for parent in stack[-1].parents if parent not in visited]
        if unvisited_parents:
            stack.append(unvisited_parents[0])
        else:
            visited[stack.pop()] = None
    return list(visited)


def _compute_exact_pmf(target: _Node) -> dict[Any, Fraction]:
    """Return the distribution of `target` by variable elimination.

    The joint table has one column for each node that a later node still depends on.
    """
    nodes = _sort_topologically(target)
    last_child = {parent: node for node in nodes for parent in node.parents}
    columns: list[_Node] = []
    table: dict[tuple[Any, ...], int] = {(): 1}
    for node in nodes:
        parent_indices = [columns.index(parent) for parent in node.parents]
        retained_indices = [
            index for index, column in enumerate(columns) if last_child[column] is not node
        ]
        next_table: dict[tuple[Any, ...], int] = defaultdict(int)
        for row, row_weight in table.items():
            retained_values = [row[index] for index in retained_indices]
            outcomes = node.outcome_function(*(row[index] for index in parent_indices))
            for value, outcome_weight in outcomes:
                next_table[*retained_values, value] += row_weight * outcome_weight
            if len(next_table) > _MAX_OUTCOME_COUNT:
                raise ValueError(
                    f"the calculation needs more than {_MAX_OUTCOME_COUNT:,} joint outcomes at once"
                )
        columns = [*(columns[index] for index in retained_indices), node]
        table = next_table
    total_weight = sum(table.values())
    if total_weight == 0:
        raise ValueError("cannot condition on events that together have probability 0")
    return {value: Fraction(weight, total_weight) for (value,), weight in table.items()}


def _convert_to_integer_weights(pmf: Mapping[Any, float | Fraction]) -> dict[Any, int]:
    """Validate `pmf`, and return proportional integer weights for its possible values."""
    for value, probability in pmf.items():
        if not 0 <= probability <= 1:
            raise ValueError(f"the probability of {value!r} must lie in [0, 1], got {probability}")
    total_probability = math.fsum(pmf.values())
    if not math.isclose(total_probability, 1, rel_tol=1e-6):
        raise ValueError(f"the probabilities must sum to 1, got {total_probability}")
    # Parse the decimal string, so that 0.1 becomes 1/10 and not the nearest binary fraction.
    exact_pmf = {value: Fraction(str(p)) for value, p in pmf.items() if p > 0}
    common_denominator = math.lcm(*(p.denominator for p in exact_pmf.values()))
    return {value: int(p * common_denominator) for value, p in exact_pmf.items()}


def _create_operator(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], RandomVariable]:
    return lambda self, other: RandomVariable._from_node(
        _create_function_node(function, self, other)
    )


def _create_reflected_operator(
    function: Callable[[Any, Any], Any],
) -> Callable[[Any, Any], RandomVariable]:
    return lambda self, other: RandomVariable._from_node(
        _create_function_node(function, other, self)
    )


def _create_comparison(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Event]:
    return lambda self, other: Event._from_node(
        _create_function_node(lambda left, right: bool(function(left, right)), self, other)
    )


class RandomVariable:
    """A random variable with finitely many values.

    Arithmetic operators return new variables, and comparisons return events. A distribution is
    computed when a method first needs it. That method raises ValueError if the conditions of
    `given` have probability 0, or if the calculation needs more than 1,000,000 joint outcomes.

    >>> x, y = RandomVariable.uniform(range(1, 7)), RandomVariable.uniform(range(1, 7))
    >>> (x + y).mean(), (x == 6).given(x + y == 11).probability()
    (7.0, 0.5)

    Args:
        pmf: The probability of each value. The values may be any hashable objects.

    Raises:
        ValueError: If `pmf` is not a mapping, a probability is outside [0, 1], or the probabilities
            do not sum to 1.
    """

    # Makes NumPy scalars defer to the reflected operators.
    __array_ufunc__ = None

    def __init__(self, pmf: Mapping[Any, float | Fraction]) -> None:
        if not isinstance(pmf, Mapping):
            raise ValueError(
                "pmf must map each value to its probability; "
                "for equally likely values use RandomVariable.uniform"
            )
        self._node = _create_source_node(_convert_to_integer_weights(pmf).items())

    @staticmethod
    def uniform(values: Iterable[Any]) -> RandomVariable:
        """Create a variable that takes each element of `values` with equal probability.

        Args:
            values: Hashable values. Repeats count, so data give their empirical distribution.

        Returns:
            A new, independent variable.

        Raises:
            ValueError: If `values` is empty.
        """
        value_counts = Counter(map(_to_python_scalar, values))
        if not value_counts:
            raise ValueError("values is empty")
        return RandomVariable._from_node(_create_source_node(value_counts.items()))

    @classmethod
    def _from_node(cls, node: _Node) -> Self:
        variable = cls.__new__(cls)
        variable._node = node
        return variable

    @cached_property
    def _exact_pmf(self) -> dict[Any, Fraction]:
        return _compute_exact_pmf(self._node)

    def _list_numeric_outcomes(self) -> list[tuple[Fraction, Fraction]]:
        """Return the (value, probability) pairs, sorted by value."""
        for value in self._exact_pmf:
            if not (isinstance(value, int | float | Fraction) and math.isfinite(value)):
                raise ValueError(
                    f"the variable's values must be finite numbers, but one value is {value!r}"
                )
        return sorted((Fraction(value), p) for value, p in self._exact_pmf.items())

    def pmf(self) -> dict[Any, float]:
        """Return a dict from each value of positive probability to its probability."""
        return {value: float(p) for value, p in self._exact_pmf.items()}

    def mean(self) -> float:
        """Return E[X].

        Raises:
            ValueError: If a value is not a finite number.
        """
        return float(sum(value * p for value, p in self._list_numeric_outcomes()))

    def variance(self) -> float:
        """Return E[X^2] - E[X]^2. The arithmetic is exact, so a large mean loses no accuracy.

        Raises:
            ValueError: If a value is not a finite number.
        """
        outcomes = self._list_numeric_outcomes()
        return float(sum(x * x * p for x, p in outcomes) - sum(x * p for x, p in outcomes) ** 2)

    def median(self) -> float:
        """Return the m for which P(X <= m) and P(X >= m) are both at least 1/2.

        If an interval of values qualifies, the result is its midpoint.

        Raises:
            ValueError: If a value is not a finite number.
        """
        values, probabilities = zip(*self._list_numeric_outcomes(), strict=True)
        cdf = list(zip(values, accumulate(probabilities), strict=True))
        lower_median = next(value for value, p in cdf if 2 * p >= 1 - _ROUNDING_TOLERANCE)
        upper_median = next(value for value, p in cdf if 2 * p > 1 + _ROUNDING_TOLERANCE)
        return float((lower_median + upper_median) / 2)

    def map(self, function: Callable[..., Any], *others: RandomVariable) -> RandomVariable:
        """Apply a function to this variable and `others`.

        Args:
            function: Maps one value of each variable to a hashable value.
            *others: The variables that are passed to `function` after this one.

        Returns:
            The variable `function(self, *others)`.

        Raises:
            TypeError: If one of `others` is a `Gaussian`.
        """
        return RandomVariable._from_node(_create_function_node(function, self, *others))

    def isin(self, values: Iterable[Any]) -> Event:
        """Test membership in `values`.

        Args:
            values: A collection of hashable values.

        Returns:
            The event that this variable takes one of `values`.

        Raises:
            ValueError: If `values` is a string.
        """
        if isinstance(values, str):
            raise ValueError("values must be a collection, got one string; wrap it in a list")
        value_set = frozenset(map(_to_python_scalar, values))
        return Event._from_node(_create_function_node(value_set.__contains__, self))

    def given(self, event: Event) -> Self:
        """Condition this variable on `event`.

        Args:
            event: The condition, such as `x > 4`.

        Returns:
            The conditional variable. Every variable computed from it has the same condition.

        Raises:
            TypeError: If `event` is not an `Event`.
        """
        _check_event(event)
        evidence = _Node(lambda has_occurred: [(None, 1)] if has_occurred else [], (event._node,))
        # `evidence` is the first parent, so that (1 / x).given(x != 0) never divides by zero.
        return self._from_node(_Node(lambda _, value: [(value, 1)], (evidence, self._node)))

    def independent_of(self, other: RandomVariable) -> bool:
        """Test whether this variable and `other` are independent.

        Args:
            other: A finite random variable or an event.

        Returns:
            Whether P(X = x and Y = y) = P(X = x) P(Y = y) for all x and y, to a relative 1e-12.

        Raises:
            TypeError: If `other` is a `Gaussian`.
        """
        joint_pmf = self.map(lambda x, y: (x, y), other)._exact_pmf
        x_marginal: dict[Any, Fraction] = defaultdict(Fraction)
        y_marginal: dict[Any, Fraction] = defaultdict(Fraction)
        for (x, y), p in joint_pmf.items():
            x_marginal[x] += p
            y_marginal[y] += p
        return len(joint_pmf) == len(x_marginal) * len(y_marginal) and all(
            abs(p - x_marginal[x] * y_marginal[y]) <= _ROUNDING_TOLERANCE * p
            for (x, y), p in joint_pmf.items()
        )

    __add__ = _create_operator(operator.add)
    __radd__ = _create_reflected_operator(operator.add)
    __sub__ = _create_operator(operator.sub)
    __rsub__ = _create_reflected_operator(operator.sub)
    __mul__ = _create_operator(operator.mul)
    __rmul__ = _create_reflected_operator(operator.mul)
    __truediv__ = _create_operator(operator.truediv)
    __rtruediv__ = _create_reflected_operator(operator.truediv)
    __pow__ = _create_operator(operator.pow)
    __rpow__ = _create_reflected_operator(operator.pow)
    __floordiv__ = _create_operator(operator.floordiv)
    __mod__ = _create_operator(operator.mod)
    __lt__ = _create_comparison(operator.lt)
    __le__ = _create_comparison(operator.le)
    __gt__ = _create_comparison(operator.gt)
    __ge__ = _create_comparison(operator.ge)
    __eq__ = _create_comparison(operator.eq)  # type: ignore[assignment]
    __ne__ = _create_comparison(operator.ne)  # type: ignore[assignment]

    def __neg__(self) -> RandomVariable:
        return self.map(operator.neg)

    def __abs__(self) -> RandomVariable:
        return self.map(abs)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a random variable is neither true nor false: write &, | and ~ for and, or and not, "
            "(1 < x) & (x < 4) for 1 < x < 4, and x.isin(values) for x in values"
        )

    def __repr__(self) -> str:
        return f"RandomVariable({self.pmf()})"


class Event(RandomVariable):
    """A random variable that is True or False.

    The constructor creates an event that is independent of all others. Combine events with `&`, `|`
    and `~`. A sum of events is the number that occur.

    Args:
        probability: The probability that the event occurs.

    Raises:
        ValueError: If `probability` is outside [0, 1].
    """

    def __init__(self, probability: float | Fraction) -> None:
        if not 0 <= probability <= 1:
            raise ValueError(f"probability must lie in [0, 1], got {probability}")
        exact_probability = Fraction(str(probability))
        super().__init__({False: 1 - exact_probability, True: exact_probability})

    def probability(self) -> float:
        """Return the probability that the event occurs."""
        return float(self._exact_pmf.get(True, 0))

    def __and__(self, other: Event) -> Event:
        _check_event(other)
        return Event._from_node(_create_function_node(operator.and_, self, other))

    def __or__(self, other: Event) -> Event:
        _check_event(other)
        return Event._from_node(_create_function_node(operator.or_, self, other))

    def __invert__(self) -> Event:
        return Event._from_node(_create_function_node(operator.not_, self))

    def __repr__(self) -> str:
        return f"Event({self.probability()})"


def _check_event(event: Event) -> None:
    if not isinstance(event, Event):
        raise TypeError(f"expected an event, such as (x == 1), got {type(event).__name__}")


class Gaussian:
    """A normally distributed random variable.

    Sums, differences and affine transformations are Gaussians that retain their covariance with the
    operands. A product of two Gaussians, or a combination with a `RandomVariable`, is a TypeError.

    >>> x, y = Gaussian(0, 1), Gaussian(0, 1)
    >>> (x + y).variance(), (x + x).variance(), (x - x).variance()
    (2.0, 4.0, 0.0)

    Args:
        mu: The mean.
        sigma: The standard deviation. 0 gives a constant.

    Raises:
        ValueError: If `mu` or `sigma` is not finite, or `sigma` is negative.
    """

    __array_ufunc__ = None

    def __init__(self, mu: float = 0.0, sigma: float = 1.0) -> None:
        if not (math.isfinite(mu) and 0 <= sigma < math.inf):
            raise ValueError(f"mu and sigma must be finite, with sigma >= 0, got {mu} and {sigma}")
        self._mu = float(mu)
        # The variable is mu plus a weighted sum of independent standard normals, keyed by identity.
        self._weights = {object(): float(sigma)} if sigma else {}

    @staticmethod
    def _from_weights(mu: float, weights: dict[object, float]) -> Gaussian:
        result = Gaussian(mu, math.hypot(*weights.values()))
        result._weights = weights
        return result

    def mean(self) -> float:
        """Return E[X]."""
        return self._mu

    def median(self) -> float:
        """Return the median, which equals the mean by symmetry."""
        return self._mu

    def variance(self) -> float:
        """Return E[X^2] - E[X]^2."""
        return self.covariance(self)

    def std(self) -> float:
        """Return the standard deviation."""
        return math.hypot(*self._weights.values())

    def covariance(self, other: Gaussian) -> float:
        """Compute the covariance with `other`.

        Args:
            other: The Gaussian Y.

        Returns:
            E[XY] - E[X] E[Y].
        """
        return math.fsum(
            weight * other._weights.get(source, 0) for source, weight in self._weights.items()
        )

    def independent_of(self, other: Gaussian) -> bool:
        """Test for zero correlation, which for jointly Gaussian variables is independence.

        Args:
            other: A Gaussian.

        Returns:
            Whether the correlation is within 1e-12 of 0, or either variable is constant.
        """
        if self.std() == 0 or other.std() == 0:
            return True
        return abs((self / self.std()).covariance(other / other.std())) <= _ROUNDING_TOLERANCE

    def cdf(self, value: float) -> float:
        """Evaluate the cumulative distribution function.

        Args:
            value: A real number.

        Returns:
            P(X <= value).
        """
        if self.std() == 0:
            return float(self._mu <= value)
        # erfc keeps its relative accuracy in the lower tail, where 1 + erf cancels.
        return math.erfc((self._mu - value) / self.std() / math.sqrt(2)) / 2

    def __add__(self, other: Gaussian | float) -> Gaussian:
        if not isinstance(other, Gaussian):
            other = Gaussian(_validate_constant(other), 0)
        summed_weights = {
            source: weight + self._weights.get(source, 0)
            for source, weight in other._weights.items()
        }
        return Gaussian._from_weights(self._mu + other._mu, self._weights | summed_weights)

    def __mul__(self, factor: float) -> Gaussian:
        return self._apply_scaling(operator.mul, _validate_constant(factor))

    def __truediv__(self, divisor: float) -> Gaussian:
        return self._apply_scaling(operator.truediv, _validate_constant(divisor))

    def _apply_scaling(
        self, operation: Callable[[float, float], float], constant: float
    ) -> Gaussian:
        weights = {source: operation(weight, constant) for source, weight in self._weights.items()}
        return Gaussian._from_weights(operation(self._mu, constant), weights)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Gaussian:
        return self * -1

    def __sub__(self, other: Gaussian | float) -> Gaussian:
        return self + other * -1.0

    def __rsub__(self, other: float) -> Gaussian:
        return -self + other

    def __repr__(self) -> str:
        return f"Gaussian(mu={self._mu:g}, sigma={self.std():g})"


def _validate_constant(value: Any) -> float:
    if isinstance(value, Gaussian | RandomVariable | str):
        raise TypeError(
            "only sums of Gaussians and their affine maps are Gaussian; "
            f"expected a number, got {type(value).__name__}"
        )
    return float(value)
