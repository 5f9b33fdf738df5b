"""`MixedFit`: a fit with random effects."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxml.data import checks
from jaxml.inference.robust import SamplingDesign
from jaxml.mixed import comparisons, resampling
from jaxml.mixed.checks import suggest_simpler_term
from jaxml.mixed.effects import RandomEffects
from jaxml.mixed.new_rows import GroupedRowEncoder
from jaxml.mixed.terms import (
    MAX_DIAGNOSED_EFFECTS,
    compute_shifts,
    list_shift_targets,
)
from jaxml.problems.solution import Solution
from jaxml.results import effects, messages, prediction
from jaxml.results.derived import Derived
from jaxml.results.estimates import Estimates
from jaxml.results.fit import Fit
from jaxml.runtime.arrays import Array
from jaxml.status import Status

if TYPE_CHECKING:
    import pandas


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MixedFit(Fit):
    """A `Fit` with random effects, from a `varying` model or a formula with `(x | g)`."""

    _random_effects: RandomEffects
    _encode_grouped_rows: GroupedRowEncoder

    @functools.cached_property
    def random(self) -> dict[str, "pandas.DataFrame"]:
        """The conditional modes of the effects, by grouping factor.

        Each pandas frame has shape (levels, effects). Requires the `formula` extra.
        """
        return self._build_effect_frames(self._random_effects.modes)

    @functools.cached_property
    def random_sd(self) -> dict[str, "pandas.DataFrame"]:
        """The conditional standard deviations of the effects, with the structure of `random`."""
        return self._build_effect_frames(self._random_effects.conditional_sds)

    @functools.cached_property
    def message(self) -> str:
        """An explanation of `status`, including integration error and singular covariances."""
        if not self._random_effects.method.is_within_tolerance:
            return self._random_effects.method.explain_error()
        widest_term = max(self._random_effects.terms, key=lambda term: len(term.effect_labels))
        effect_count = len(widest_term.effect_labels)
        if self.status == Status.NOT_CONVERGED and effect_count > MAX_DIAGNOSED_EFFECTS:
            return (
                "No maximum was confirmed; params is the last iterate. The covariance of the "
                f"{effect_count} effects of {widest_term.group_name} may be singular, which is "
                f"diagnosed for at most {MAX_DIAGNOSED_EFFECTS}. "
                f"{suggest_simpler_term(widest_term)}."
            )
        layout = self._encoder.layout
        divergent_mask = self._state.solution.divergence_signs[0] != 0
        singular_group_names = [
            term.group_name
            for term in self._random_effects.terms
            if len(term.correlation_labels) > 1
            and divergent_mask[layout.slots[term.correlation_name].unconstrained_slice].any()
        ]
        prefix = "".join(
            f"The covariance of the effects of {name} is singular. "
            for name in singular_group_names
        )
        return prefix + messages.format_status_message(self._state, self._encoder, None)

    def simulate(self, *data: Any, n: int | None = None, seed: int = 0, **named_data: Any) -> Array:
        """Draw new random effects, and then responses, from the fitted model.

        Args:
            *data: New rows with their group labels, as for `predict`. The levels need not have
                been in the fit. Defaults to the fitted rows, each repeated by its weight.
            n: Must be None, because each row needs a group.
            seed: Seed of the random number generator.
            **named_data: Per-row inputs of a formula fit, as for `predict`. `random=False` sets
                every effect to 0.

        Returns:
            One simulated response per row.

        Raises:
            ValueError: If `n` is given, or if `data` lacks a covariate or the group labels.
        """
        (partition,) = self._state.partitions
        if n is not None:
            raise ValueError("with random effects, simulate takes rows and their groups, not n=")
        should_apply_effects = named_data.pop("random", True)
        if data:
            covariates, groups = self._encode_grouped_rows(
                self._encoder, data, named_data, needs_groups=True
            )
        else:
            dataset, groups = resampling.expand_weighted_rows(partition)
            covariates = tuple(
                dataset.columns[index] for index in self.model.covariate_indices[:-1]
            )
        params = self._encoder.layout.unpack_params(self._state.solution.position[0])
        drawn_effects = resampling.draw_random_effects(
            self._random_effects.terms, groups, params, np.random.default_rng(seed)
        )
        shifts = compute_shifts(self._random_effects.terms, groups, drawn_effects)
        if not should_apply_effects:
            shifts = shifts * 0
        with self._state.spec.placement.use_local_device():
            return prediction.simulate_from_covariates(self, [*covariates, shifts], None, seed)

    def effects(self, at: Mapping[str, Any] | None = None, random: bool = True) -> Derived:
        """Compute the average marginal effects in a typical group, whose random effects are 0.

        Args:
            at: Values by variable name, each of which replaces that variable in every row.
            random: Must be set to False, because the standard errors would omit the uncertainty
                of the conditional modes.

        Returns:
            A `Derived` with each variable's effect on the mean, averaged over the fitted rows.

        Raises:
            ValueError: If `random` is True.
        """
        with self._state.spec.placement.use_local_device():
            return effects.compute_average_effects(self, at or {}, {"random": random})

    def _build_effect_frames(self, term_values: Sequence[Array]) -> dict[str, "pandas.DataFrame"]:
        """Join the (levels, effects) arrays of the terms into one frame per grouping factor."""
        pd = checks.import_optional_dependency("pandas", "formula")
        frames: dict[str, pandas.DataFrame] = {}
        for term, group, values in zip(
            self._random_effects.terms, self._random_effects.groups, term_values, strict=True
        ):
            index = pd.Index(list(map(_format_level, group.levels)), name=term.group_name)
            frame = pd.DataFrame(values.copy(), index, list(term.effect_labels))
            frames[term.group_name] = pd.concat([frames.get(term.group_name), frame], axis=1)
        return frames

    @property
    def _integrates_coefficients(self) -> bool:
        return self._random_effects.method.is_reml

    def _get_summary_header(self) -> list[tuple[str, str]]:
        pairs = zip(self._random_effects.terms, self._random_effects.groups, strict=True)
        level_counts = dict.fromkeys(
            f"{len(group.levels):,} of {term.group_name}" for term, group in pairs
        )
        model_line, *other_lines = super()._get_summary_header()
        method_line = "Method", str(self._random_effects.method)
        return [model_line, method_line, ("Groups", ", ".join(level_counts)), *other_lines]

    def _encode_new_data(self, data: Sequence[Any], named_data: dict[str, Any]) -> Sequence[Any]:
        """Append the shifts at the conditional modes, or zeros if the user gave `random=False`."""
        named_data = dict(named_data)
        uses_effects = bool(named_data.pop("random", True))
        if not data and not named_data:
            *fitted_covariates, shifts = prediction.get_fitted_covariates(self)
            return [*fitted_covariates, shifts * uses_effects]
        covariates, groups = self._encode_grouped_rows(
            self._encoder, data, named_data, uses_effects
        )
        if uses_effects:
            return [*covariates, self._random_effects.predict_shifts(groups)]
        if covariates:
            row_count = np.shape(covariates[0])[0]
        else:
            row_count = len(groups[0].codes) if groups else 1
        target_count = len(list_shift_targets(self._random_effects.terms))
        return [*covariates, np.zeros((row_count, target_count))]

    def _check_prediction_errors(self, named_data: dict[str, Any]) -> None:
        if named_data.get("random", True):
            raise ValueError(
                "the standard errors would omit the uncertainty of each group's random effects; "
                "pass random=False for a typical group, whose effects are zero"
            )

    def _resolve_sampling_design(self, sampling: SamplingDesign) -> SamplingDesign:
        if self._integrates_coefficients:
            raise ValueError(
                "the REML criterion is not a sum over groups, so it has no robust standard errors; "
                "use reml=False"
            )
        return resampling.resolve_group_clusters(self._state, sampling)

    def _refit_replicates(
        self, should_resample: bool, reps: int, seed: int, sampling: SamplingDesign
    ) -> Iterator[Solution]:
        return resampling.refit_mixed_replicates(self._state, should_resample, reps, seed, sampling)

    def _check_comparable(self, other: Estimates) -> None:
        comparisons.check_same_method(_pair_with_effects(self), _pair_with_effects(other))

    def _find_nesting_violation(self, full: Estimates) -> str | None:
        return comparisons.find_random_nesting_violation(
            _pair_with_effects(self), _pair_with_effects(full)
        )


def _pair_with_effects(fit: Estimates) -> comparisons.ComparedFit:
    effects = fit._random_effects if isinstance(fit, MixedFit) else None
    return comparisons.ComparedFit(fit._state, effects)


def _format_level(level: Any) -> Any:
    """Return the level of an interaction as "a:b", and any other level unchanged."""
    return ":".join(map(str, level)) if isinstance(level, tuple) else level
