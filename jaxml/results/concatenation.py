"""`concatenate_fits`: one batch from several fits of the same model."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxml.data.alignment import get_member_labels
from jaxml.inference import constrained_scale, member_states
from jaxml.results.equivalence import are_equivalent
from jaxml.results.fit import Fit, assemble_batch
from jaxml.results.member_encoders import concatenate_encoders
from jaxml.results.member_labels import concatenate_labels
from jaxml.runtime.arrays import Array

_MAX_LISTED_LABEL_COUNT = 8

type _Setting = tuple[str, Any, str]
"""The name of something that the fits must share, its value, and that value as text."""


def concatenate_fits(fits: Iterable[Fit]) -> Fit:
    """Join fits of the same model into one batch, without refitting them or copying their data.

    The fits may come from other processes, and may differ in their row counts, initial values,
    fixed values and `prior_args`. A single fit counts as one member.

    >>> import jaxml
    >>> parts = [jaxml.fit_batch(jaxml.poisson, y) for y in ([[1, 3], [2, 4]], [[4, 5, 6]])]
    >>> jaxml.concatenate_fits(parts).params["rate"].round(6)
    array([2., 3., 5.])

    Args:
        fits: One or more fits without random effects.

    Returns:
        A batch with the members of each fit in order. Labelled members keep their labels as
        `groups`, and unlabelled ones are numbered from 0. It has data only if every fit has.

    Raises:
        ValueError: If `fits` is empty, or only some have labels. Also if two differ in their model,
            formula, parameters, choice of fixed parameters, classes, penalty, prior, `dtype`,
            kind of standard errors, or use of `optimizer` or `trace`.
        TypeError: If `fits` is not a collection of `Fit` objects.
    """
    fits = _validate_fits(fits)
    first_settings = list(_iter_settings(fits[0]))
    for index, fit in enumerate(fits[1:], 1):
        _check_same_settings(first_settings, fit, index)
    member_counts = [len(fit._state.loglik) for fit in fits]
    state = member_states.concatenate_states(
        [member_states.unbind_prior(fit._state) for fit in fits]
    )
    parameter_counts = None
    if not state.has_data:
        parameter_counts = np.concatenate([fit._parameter_counts for fit in fits])
    return assemble_batch(
        state=state,
        member_encoders=concatenate_encoders([fit._list_member_encoders() for fit in fits]),
        labels=_concatenate_member_labels(fits),
        robust_covariance_factor=member_states.concatenate_leaves(
            [fit._robust_covariance_factor for fit in fits]
        ),
        sampling_design=member_states.concatenate_designs(
            [fit._sampling_design for fit in fits], member_counts
        ),
        parameter_counts=parameter_counts,
    )


def _validate_fits(fits: Any) -> list[Fit]:
    if not isinstance(fits, Iterable):
        raise TypeError(f"concatenate_fits takes a list of fits, not a {type(fits).__name__}")
    fits = list(fits)
    if not fits:
        raise ValueError("concatenate_fits needs at least one fit, but fits is empty")
    for index, fit in enumerate(fits):
        if not isinstance(fit, Fit):
            raise TypeError(f"concatenate_fits: fits[{index}] is a {type(fit).__name__}, not a Fit")
        if fit.model.is_marginal:
            raise ValueError(
                f"concatenate_fits: fits[{index}] has random effects, which a batch cannot have"
            )
    return fits


def _iter_settings(fit: Fit) -> Iterator[_Setting]:
    """Yield what must be equal between the fits. A cause comes before its consequences."""
    state = member_states.unbind_prior(fit._state)
    spec = state.spec
    encoder = fit._encoder
    is_loaded = state.row_summary is not None
    yield "use of load_fit", is_loaded, str(is_loaded)
    formula = dict(encoder.get_summary_header()).get("Formula")
    yield "formula", formula, repr(formula)
    yield "model", spec.model, spec.model.name
    yield "classes", fit.classes, str(fit.classes)
    labels = fit.labels
    yield "parameters", tuple(labels), _format_labels(labels)
    fixed_indices = np.flatnonzero(
        constrained_scale.find_dependent_entries(spec.layout, state.fixed_mask)
    )
    fixed_text = _format_labels([labels[index] for index in fixed_indices])
    yield "fixed parameters", state.fixed_mask, fixed_text
    constraints = [f"{name} {slot.constraint}" for name, slot in spec.layout.slots.items()]
    yield "constraints", spec.layout.entries, _format_labels(constraints)
    yield "column names", encoder.column_names, str(encoder.column_names)
    yield "levels or fitted transforms, such as the mean in center(x)", encoder.get_encoding(), ""
    for name, value in spec._asdict().items():
        if name not in ("model", "layout", "placement", "is_restricted"):
            yield f"{name}=", value, getattr(value, "__name__", str(value))
    flags = {
        "use of optimizer=": state.uses_custom_optimiser,
        "reml=": spec.is_restricted,
        "trace=": state.trajectory is not None,
        "use of sampling_weights=": fit._sampling_design.has_sampling_weights,
        "use of robust()": fit._robust_covariance_factor is not None,
        "number of clustering variables": len(fit._sampling_design.cluster_codes),
    }
    for name, value in flags.items():
        yield name, value, str(value)


def _check_same_settings(first_settings: Sequence[_Setting], fit: Fit, index: int) -> None:
    for (name, first_value, first_text), (_, value, text) in zip(
        first_settings, _iter_settings(fit), strict=True
    ):
        if are_equivalent(first_value, value):
            continue
        detail = f": {first_text} against {text}"
        if first_text == text:
            detail = f": both are {text}, but their definitions differ" if text else ""
        raise ValueError(
            f"concatenate_fits: fits[0] and fits[{index}] differ in their {name}{detail}"
        )


def _format_labels(labels: Sequence[str]) -> str:
    ellipsis = ", ..." if len(labels) > _MAX_LISTED_LABEL_COUNT else ""
    return f"[{', '.join(labels[:_MAX_LISTED_LABEL_COUNT])}{ellipsis}]"


def _concatenate_member_labels(fits: Sequence[Fit]) -> Array | None:
    has_labels = [fit.groups is not None for fit in fits]
    if not any(has_labels):
        return None
    # The first of several slices of a frame has the index 0, 1, 2, ..., which gives no `groups`.
    label_arrays = [
        get_member_labels(fit._encoder.input_axis_labels) if fit.groups is None else fit.groups
        for fit in fits
    ]
    for index, labels in enumerate(label_arrays):
        if labels is None or len(labels) != len(fits[index]._state.loglik):
            raise ValueError(
                f"concatenate_fits: fits[{has_labels.index(True)}] has member labels, but "
                f"fits[{index}] has none; fit it with member_labels="
            )
    return concatenate_labels(list(map(np.asarray, label_arrays)))
