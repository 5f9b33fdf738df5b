"""Objects that behave differently have different fingerprints, or none."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import Primitive
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxml
from jaxml.models.combinators.truncated import _build_log_mass_function
from jaxml.models.model import build_derived_model
from jaxml.parameters.constraints import Constraint, Positive
from jaxml.runtime.config import ExecutionMode
from jaxml.runtime.fingerprint import compute_fingerprint
from jaxml.runtime.packing import pack_tree
from jaxml.runtime.tracing import trace_function
from jaxml.solvers.ellipsoid import ELLIPSOID_STEP_RULE
from jaxml.solvers.newton import NEWTON_STEP_RULE


class UserTuple(NamedTuple):
    value: int


@dataclasses.dataclass(frozen=True)
class UserConstraint(Constraint):
    pass


@functools.wraps(pack_tree)
def wrap_pack_tree(*arguments):
    return pack_tree(*arguments)


def get_digest(value):
    return compute_fingerprint(value).digest


def trace_on_vector(function):
    return jax.tree.structure(trace_function(function, jax.ShapeDtypeStruct((3,), float))[0])


def assert_distinct(values):
    digests = list(map(get_digest, values))
    assert None not in digests
    assert len(set(digests)) == len(values)


def test_plain_values_are_distinct():
    scalars = [None, 0, False, 0.0, -0.0, "0", b"0", 1, True, 1.0, np.float32(1), np.int32(1)]
    containers = [(), [], {}, ((),), (1, 2), (2, 1), ((1,), 2), (1, (2,)), (12,), {1: 2}, ("1", 2)]
    others = [np.dtype("f4"), np.dtype("f8"), float, np.float64, *ExecutionMode, slice(1, 2)]
    assert_distinct([*scalars, *containers, *others, NEWTON_STEP_RULE, ELLIPSOID_STEP_RULE])


def test_partial_arguments_are_distinct():
    partials = [functools.partial(pack_tree, value) for value in (1, 2)]
    assert_distinct([pack_tree, *partials, functools.partial(pack_tree, tree=1)])


def test_closures_over_different_values_are_distinct():
    arguments = itertools.product([jaxml.weibull, jaxml.gamma], [True], [True, False])
    assert_distinct([_build_log_mass_function(*items) for items in arguments])


def test_builtin_models_are_distinct():
    families = [
        value for name in jaxml.__all__ if isinstance(value := getattr(jaxml, name), jaxml.Model)
    ]
    combinations = [
        jaxml.regression(jaxml.bernoulli, link="cloglog"),
        jaxml.regression(jaxml.gaussian, intercept=False),
        jaxml.censored(jaxml.weibull),
        jaxml.censored(jaxml.weibull, "left"),
        jaxml.censored(jaxml.gamma),
        jaxml.delayed_entry(jaxml.weibull),
        jaxml.truncated(jaxml.poisson, 1),
        jaxml.truncated(jaxml.poisson, 2),
        jaxml.hurdle(jaxml.poisson),
        jaxml.zero_inflated(jaxml.poisson),
        jaxml.mixture(jaxml.gaussian, jaxml.gaussian),
        jaxml.mixture(jaxml.gaussian, jaxml.laplace),
    ]
    assert_distinct([*families, *combinations])
    assert_distinct([model.log_prob for model in combinations if "intercept" not in model.params])


def test_rebuilt_model_has_same_fingerprint():
    model = jaxml.censored(jaxml.weibull)
    rebuilt_model = build_derived_model.__wrapped__(model.origin.builder, jaxml.weibull)
    assert rebuilt_model.log_prob is not model.log_prob
    assert get_digest(rebuilt_model.log_prob) == get_digest(model.log_prob) is not None


def test_traced_programs_are_distinct():
    functions = [
        lambda x: x**2,
        lambda x: x**3,
        lambda x: x**2.5,
        lambda x: x**3.5,
        lambda x: x[0] - x[1],
        lambda x: x[1] - x[0],
        lambda x: x - jnp.exp(x),
        lambda x: jnp.exp(x) - x,
        lambda x: x.astype("float32"),
        lambda x: (x,),
        lambda x: [x],
        jax.jit(lambda x: x * 2.0),
        jax.jit(lambda x: x * 3.0),
    ]
    assert_distinct(list(map(trace_on_vector, functions)))


def test_shardings_are_distinct():
    devices = jax.devices("cpu")
    shardings = [
        NamedSharding(Mesh(np.array(ordered_devices), ("devices",)), spec)
        for ordered_devices in (devices, devices[::-1], devices[:1])
        for spec in (PartitionSpec(), PartitionSpec("devices"))
    ]
    assert_distinct([*shardings, *(jax.device_put(0, device).sharding for device in devices)])


@pytest.mark.parametrize(
    "value",
    [
        object(),
        lambda: None,
        wrap_pack_tree,
        jnp.exp,
        jax.jacfwd,
        optax.adam(0.1),
        UserTuple(1),
        UserConstraint(),
        dataclasses.replace(jaxml.gaussian, name="copy"),
        functools.partial(pack_tree, print),
        Primitive("exp"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_unknown_object_is_opaque(value):
    assert get_digest((1, Positive())) is not None
    assert get_digest((1, Positive(), {"nested": value})) is None


def test_derivative_rule_and_callback_are_opaque():
    assert get_digest(trace_on_vector(jax.nn.relu)) is None
    assert get_digest(trace_on_vector(lambda x: jax.pure_callback(np.exp, x, x))) is None


def test_cycles_are_followed_once():
    first = [1]
    second = [2]
    for items in first, second:
        items.append(items)
    assert_distinct([first, second])


def test_floats_and_arrays_may_be_data():
    values = np.array([0.0, 1.0, 1.0])
    for value in (
        0.37,
        (object(), values),
        jaxml.truncated(jaxml.gaussian, 0.37).log_prob,
        jaxml.interval(0.1, 0, 0.37).constraint,
        trace_on_vector(jax.jit(lambda x: x * values)),
    ):
        assert compute_fingerprint(value).may_hold_data
    for value in (
        jaxml.gaussian.log_prob,
        jaxml.unit(0.5).constraint,
        jaxml.truncated(jaxml.poisson, 1).log_prob,
        trace_on_vector(lambda x: 0.37 * x * values),
    ):
        assert not compute_fingerprint(value).may_hold_data
