"""Curves, contour plots and surface plots of the log-likelihood of a fit."""

from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxml.data import checks
from jaxml.plot import canvas, inspection, iterates, slices
from jaxml.plot.canvas import ArtistOptions, Axes, Axes3D
from jaxml.plot.fit_sets import Fits, FitSet, TracedFit, build_fit_set
from jaxml.plot.slices import AxisLimits, SliceParameter
from jaxml.results.fit import Fit
from jaxml.runtime.arrays import Array

_CURVE_POINT_COUNT = 201
_GRID_POINTS_PER_AXIS = 81
_COLOUR_MAP = "YlGnBu_r"
_POINT_STYLE: ArtistOptions = {"mec": "white", "ms": 8, "ls": ""}
_ESTIMATE_STYLE: dict[str, Any] = _POINT_STYLE | {"marker": "o", "color": "crimson", "zorder": 5}
_COMPARISON_ESTIMATE_STYLE = _ESTIMATE_STYLE | {"marker": "*", "color": "black", "ms": 14}
_COMPARISON_GREYS = "0.62", "1.0"
"""A neutral background, on which the colour of every path is distinct."""

_TRUTH_STYLE = _POINT_STYLE | {"marker": "X", "color": "black", "zorder": 6}
_TRACE_LABEL = "optimiser's path"
_TRACE_STYLE: ArtistOptions = {
    "marker": "o",
    "color": "darkorange",
    "ms": 3.5,
    "lw": 1.4,
    "zorder": 3,
}


class _LikelihoodGrid(NamedTuple):
    """The log-likelihood `z` on a mesh grid of the values `x` and `y` of two parameters."""

    parameters: tuple[SliceParameter, SliceParameter]
    x: Array
    y: Array
    z: Array


def likelihood_curve(
    fit: Fits,
    name: str,
    *,
    xlim: AxisLimits | None = None,
    truth: Mapping[str, Any] | None = None,
    log: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Plot the log-likelihood against one parameter, with the others at their estimates.

    The log-likelihood includes any penalty or prior. Given several fits, the curve passes through
    the best maximum, and each optimiser's iterates are projected onto it.

    Args:
        fit: A single fit; the result of `compare_optimizers`; or a dict from legend labels to fits
            of one likelihood, made with `trace=True`.
        name: A scalar parameter, or one of `fit.labels`.
        xlim: The range of the parameter. Defaults to about four standard errors on each side of the
            estimate, widened to include its true value and the iterates that do not diverge.
        truth: True parameter values to mark, by name or label.
        log: If False, plot the likelihood instead of its logarithm.
        ax: The axes to draw on. Defaults to a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `fit` is a batch; if `name` or a key of `truth` is unknown; if `name` is
            fixed or is constrained jointly with other entries; if `xlim` is invalid, or is omitted
            for an unbounded parameter without a standard error; if the log-likelihood is not finite
            anywhere in the range; if `log` is False and the likelihood is too large or small; or if
            `convergence` would reject a dict of fits.
    """
    fit_set = FitSet([], fit) if isinstance(fit, Fit) else build_fit_set(fit)
    best_fit = fit_set.best_fit
    parameter = _build_parameter(fit_set, name, truth)
    x_values = _build_axis_values(fit_set, parameter, xlim, _CURVE_POINT_COUNT)
    logliks = slices.evaluate_loglik_slice(best_fit, [parameter], [x_values])
    _check_any_finite(logliks)
    if not log and abs(np.nanmax(logliks)) > 600:
        raise ValueError("the likelihood is too large or too small for a float; use log=True")
    to_height = np.asarray if log else np.exp
    reference = fit_set.reference
    maximum = reference.loglik if reference else inspection.get_final_loglik(best_fit)
    ax = canvas.ensure_axes(ax)
    is_comparison = not isinstance(fit, Fit)
    ax.plot(x_values, to_height(logliks), color="0.6" if is_comparison else None)
    if np.isfinite(parameter.truth):
        ax.axvline(parameter.truth, color="black", ls="--", lw=1, label="truth")
    style = _COMPARISON_ESTIMATE_STYLE if is_comparison else _ESTIMATE_STYLE
    point = [parameter.estimate, float(to_height(maximum))]
    _draw_estimate(ax, point, _get_estimate_label(fit_set), style, xlim)
    marker_entries = canvas.get_legend_entries(ax)
    paths = []
    for traced_fit in fit_set.traced_fits:
        values = inspection.get_iterates(traced_fit.fit, parameter.parameter_index)
        path_logliks = slices.evaluate_loglik_slice(best_fit, [parameter], [values])
        paths.append(np.column_stack([values, to_height(path_logliks)]))
    path_entries = iterates.draw_paths(ax, fit_set.traced_fits, paths, is_on_curve=True)
    canvas.set_axis_labels(ax, x=name, y=_format_likelihood_label(best_fit, log))
    canvas.add_legend_below(ax, path_entries | marker_entries)
    return ax


def profile(
    fit: Fit,
    name: str,
    *,
    level: float = 0.95,
    values: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the profile log-likelihood of one parameter, and shade its confidence interval.

    The other parameters are refitted at each value.

    Args:
        fit: A single fit.
        name: A scalar parameter, or one of `fit.labels`.
        level: The confidence level of the profile interval.
        values: The parameter values at which to evaluate the profile, as for `Fit.profile`.
        ax: The axes to draw on. Defaults to a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `Fit.profile` or `Fit.confint` rejects the arguments, or a limit of the
            interval is NaN.
    """
    grid, logliks = fit.profile(name, values)
    low, high = np.ravel(fit.confint(level, "profile", name)[name])
    if np.isnan([low, high]).any():
        raise ValueError(f"{name} has no profile interval: {fit.message}")
    estimates = inspection.flatten_parameter_values(fit, fit.params)
    estimate = estimates[inspection.get_parameter_index(fit, name)]
    order = np.argsort(grid)
    max_loglik = fit._state.maximum_log_likelihood
    ax = canvas.ensure_axes(ax)
    (line,) = ax.plot(grid[order], logliks[order])
    threshold = max_loglik - NormalDist().inv_cdf((1 + level) / 2) ** 2 / 2
    ax.axhline(threshold, color="grey", ls="--", lw=1)
    _draw_estimate(ax, [estimate, max_loglik], _get_estimate_label(FitSet([], fit)))
    xlim = ax.get_xlim()
    bottom, top = ax.get_ylim()
    # Extend the y axis, so that the legend overlaps neither the curve nor the shaded interval.
    ax.set(xlim=xlim, ylim=(bottom, top + 0.25 * (top - bottom)))
    left, right = np.clip([low, high], *xlim)
    ax.axvspan(
        left,
        right,
        ymax=0.8,
        color=line.get_color(),
        alpha=0.15,
        lw=0,
        label=f"{100 * level:g}% interval: {low:.4g} to {high:.4g}",
    )
    canvas.set_axis_labels(ax, x=name, y=f"profile {_format_likelihood_label(fit)}")
    canvas.add_legend(ax, loc="upper center")
    return ax


def contour(
    fit: Fits,
    x: str,
    y: str,
    *,
    xlim: AxisLimits | None = None,
    ylim: AxisLimits | None = None,
    truth: Mapping[str, Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot contours of the log-likelihood over two parameters, with the others at their estimates.

    The log-likelihood includes any penalty or prior. The plot marks the estimate, `truth`, and the
    optimiser's iterates if the fit was made with `trace=True`. Given several fits, the slice passes
    through the best maximum, and each path has the colour that it has in `convergence`.

    Args:
        fit: A single fit; the result of `compare_optimizers`; or a dict from legend labels to fits
            of one likelihood, made with `trace=True`.
        x: The parameter on the x axis: a scalar parameter, or one of `fit.labels`.
        y: The parameter on the y axis.
        xlim: The range of `x`. Defaults to about four standard errors on each side of the estimate,
            widened to include the true value and the iterates that do not diverge.
        ylim: The range of `y`, with the same default.
        truth: True parameter values to mark, by name or label.
        ax: The axes to draw on. Defaults to a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `likelihood_curve` would reject `fit`, either parameter or its range, `x` and
            `y` are the same entry, or the log-likelihood is constant in the plotted region.
    """
    is_comparison = not isinstance(fit, Fit)
    fit_set = _wrap_single_fit(fit) if isinstance(fit, Fit) else build_fit_set(fit)
    grid = _evaluate_likelihood_grid(fit_set, x, y, xlim, ylim, truth)
    levels = _compute_contour_levels(grid)
    ax = canvas.ensure_axes(ax)
    colors = checks.import_optional_dependency("matplotlib.colors", "plot")
    norm = colors.BoundaryNorm(levels, 256, extend="min")
    mesh = (grid.x, grid.y, grid.z)
    greys = colors.LinearSegmentedColormap.from_list("greys", _COMPARISON_GREYS)
    colour_map = greys if is_comparison else _COLOUR_MAP
    filled_contours = ax.contourf(*mesh, levels, cmap=colour_map, norm=norm, extend="min")
    ax.contour(*mesh, levels[:-1], colors="white", linewidths=0.4, linestyles="solid")
    # Show enough decimals to distinguish the two closest levels.
    decimal_count = max(0, int(np.ceil(-np.log10(levels[-1] - levels[-2]))))
    tick_format = f"{{x:.{decimal_count}f}}"
    ax.figure.colorbar(
        filled_contours, ax=ax, label=_format_likelihood_label(fit_set.best_fit), format=tick_format
    )
    _draw_markers(
        ax, fit_set, grid, _COMPARISON_ESTIMATE_STYLE if is_comparison else _ESTIMATE_STYLE
    )
    marker_entries = canvas.get_legend_entries(ax)
    paths = [_get_path(traced_fit.fit, grid) for traced_fit in fit_set.traced_fits]
    path_entries = iterates.draw_paths(ax, fit_set.traced_fits, paths)
    ax.locator_params(nbins=6)
    canvas.set_axis_labels(ax, x=x, y=y)
    canvas.add_legend_below(ax, path_entries | marker_entries)
    return ax


def surface(
    fit: Fit,
    x: str,
    y: str,
    *,
    xlim: AxisLimits | None = None,
    ylim: AxisLimits | None = None,
    truth: Mapping[str, Any] | None = None,
    ax: Axes3D | None = None,
) -> Axes3D:
    """Plot the log-likelihood and the markers of `contour` as a 3-D surface.

    Args:
        fit: A single fit.
        x: The parameter on the x axis: a scalar parameter, or one of `fit.labels`.
        y: The parameter on the y axis.
        xlim: The range of `x`, as for `contour`.
        ylim: The range of `y`, as for `contour`.
        truth: True parameter values to mark, by name or label.
        ax: Axes created with `projection="3d"`. Defaults to a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `contour` would reject the arguments, or `ax` is not three-dimensional.
    """
    fit_set = _wrap_single_fit(fit)
    grid = _evaluate_likelihood_grid(fit_set, x, y, xlim, ylim, truth)
    levels = _compute_contour_levels(grid)
    axes: Axes3D = canvas.ensure_axes(ax, "3d")
    colors = checks.import_optional_dependency("matplotlib.colors", "plot")
    norm = colors.Normalize(levels[0], levels[-1])
    # Automatic depth ordering would draw the surface over the markers that lie on it.
    axes.computed_zorder = False
    axes.plot_surface(
        grid.x, grid.y, grid.z, cmap=_COLOUR_MAP, norm=norm, edgecolor=(0, 0, 0, 0.25), lw=0.2
    )
    if fit_set.traced_fits:
        x_values, y_values = _get_path(fit, grid).T
        _draw_points(axes, fit, grid, (x_values, y_values), _TRACE_STYLE | {"label": _TRACE_LABEL})
    _draw_markers(axes, fit_set, grid, _ESTIMATE_STYLE)
    axes.locator_params(nbins=4)
    axes.locator_params("y", prune="lower")
    axes.tick_params(labelsize="small", pad=1)
    axes.zaxis.set_tick_params(pad=5)
    axes.zaxis.labelpad = 10
    axes.set_box_aspect(None, zoom=0.86)
    canvas.set_axis_labels(axes, x=x, y=y, z=_format_likelihood_label(fit))
    canvas.add_legend(axes, loc="upper center", ncols=3, columnspacing=1, handletextpad=0.4)
    return axes


def _wrap_single_fit(fit: Fit) -> FitSet:
    """Unlike a fit among several, a single one need not have a trace."""
    traced_fit = TracedFit(fit, _TRACE_LABEL, {"color": _TRACE_STYLE["color"]})
    return FitSet([] if fit.trace is None else [traced_fit], fit)


def _build_parameter(fit_set: FitSet, name: str, truth: Mapping[str, Any] | None) -> SliceParameter:
    """Return the entry `name`, whose estimate is the reference's if there is one."""
    parameter = slices.build_slice_parameter(fit_set.best_fit, name, truth)
    if fit_set.reference is None:
        return parameter
    estimates = inspection.flatten_parameter_values(fit_set.best_fit, fit_set.reference.params)
    return parameter._replace(estimate=estimates[parameter.parameter_index])


def _build_axis_values(
    fit_set: FitSet, parameter: SliceParameter, limits: AxisLimits | None, point_count: int
) -> Array:
    path_values = iterates.select_values_in_view(fit_set, parameter) if limits is None else ()
    return slices.build_parameter_grid(
        fit_set.best_fit, parameter, limits, point_count, path_values
    )


def _evaluate_likelihood_grid(
    fit_set: FitSet,
    x_name: str,
    y_name: str,
    xlim: AxisLimits | None,
    ylim: AxisLimits | None,
    truth: Mapping[str, Any] | None,
) -> _LikelihoodGrid:
    x_parameter = _build_parameter(fit_set, x_name, truth)
    y_parameter = _build_parameter(fit_set, y_name, truth)
    if x_parameter.parameter_index == y_parameter.parameter_index:
        raise ValueError(f"x and y must be different entries, but both are {x_name}")
    x_values = _build_axis_values(fit_set, x_parameter, xlim, _GRID_POINTS_PER_AXIS)
    y_values = _build_axis_values(fit_set, y_parameter, ylim, _GRID_POINTS_PER_AXIS)
    x_mesh, y_mesh = np.meshgrid(x_values, y_values)
    parameters = (x_parameter, y_parameter)
    logliks = slices.evaluate_loglik_slice(fit_set.best_fit, parameters, (x_mesh, y_mesh))
    _check_any_finite(logliks)
    return _LikelihoodGrid(parameters, x=x_mesh, y=y_mesh, z=logliks)


def _compute_contour_levels(grid: _LikelihoodGrid) -> Array:
    """Return ascending levels whose contours are evenly spaced around a quadratic maximum."""
    max_loglik = np.nanmax(grid.z)
    loglik_range = max_loglik - np.nanquantile(grid.z, 0.03)
    levels = max_loglik - loglik_range * np.linspace(1, 0, 12) ** 2
    if not np.all(np.diff(levels) > 0):
        raise ValueError("the log-likelihood is flat within xlim and ylim")
    return levels


def _get_path(fit: Fit, grid: _LikelihoodGrid) -> Array:
    """Return the iterates of the two parameters of `grid`, with shape (iterates, 2)."""
    return np.column_stack(
        [inspection.get_iterates(fit, parameter.parameter_index) for parameter in grid.parameters]
    )


def _draw_markers(
    ax: Axes, fit_set: FitSet, grid: _LikelihoodGrid, estimate_style: ArtistOptions
) -> None:
    """Draw the true values and the estimate, and limit the axes to `grid`."""
    fit = fit_set.best_fit
    truth = [[parameter.truth] for parameter in grid.parameters]
    estimate = [[parameter.estimate] for parameter in grid.parameters]
    _draw_points(ax, fit, grid, truth, _TRUTH_STYLE | {"label": "truth"})
    _draw_points(ax, fit, grid, estimate, estimate_style | {"label": _get_estimate_label(fit_set)})
    ax.set(xlim=(grid.x.min(), grid.x.max()), ylim=(grid.y.min(), grid.y.max()))


def _draw_points(
    ax: Axes, fit: Fit, grid: _LikelihoodGrid, values: Sequence[Array], style: ArtistOptions
) -> None:
    """Draw the points with the x and y `values`, unless all are outside `grid`."""
    x_values, y_values = values
    visible_mask = _is_within_limits(x_values, (grid.x.min(), grid.x.max()))
    visible_mask &= _is_within_limits(y_values, (grid.y.min(), grid.y.max()))
    if not visible_mask.any():
        return
    if ax.name == "3d":
        # 3-D axes do not clip, so replace the points outside the limits with NaN.
        logliks = slices.evaluate_loglik_slice(fit, grid.parameters, values)
        ax.plot(x_values, y_values, np.where(visible_mask, logliks, np.nan), **style)
    else:
        ax.plot(x_values, y_values, **style)


def _draw_estimate(
    ax: Axes,
    point: Sequence[float],
    label: str,
    style: ArtistOptions = _ESTIMATE_STYLE,
    xlim: AxisLimits | None = None,
) -> None:
    """Mark `point`, the estimate and the maximum, if it is finite and within `xlim`."""
    if np.isfinite(point).all() and (xlim is None or _is_within_limits(point[0], xlim)):
        ax.plot(*point, **style, label=f"{label}: {point[0]:.4g}")


def _is_within_limits(values: Array, limits: AxisLimits) -> Array:
    """Return whether each value is within `limits`, to a tolerance relative to their range."""
    tolerance = 1e-6 * (limits[1] - limits[0])
    above_lower_mask = np.greater_equal(values, limits[0] - tolerance)
    return above_lower_mask & np.less_equal(values, limits[1] + tolerance)


def _check_any_finite(logliks: Array) -> None:
    if np.isnan(logliks).all():
        raise ValueError("the log-likelihood is nowhere finite within the axis limits")


def _format_likelihood_label(fit: Fit, is_log_scale: bool = True) -> str:
    label = "log-likelihood" if is_log_scale else "likelihood"
    return f"penalised {label}" if inspection.is_penalised(fit) else label


def _get_estimate_label(fit_set: FitSet) -> str:
    if fit_set.reference:
        return fit_set.reference.name
    return "estimate" if inspection.is_penalised(fit_set.best_fit) else "MLE"
