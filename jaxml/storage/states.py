"""The numerical results of a fit: its solution, covariances, penalty and optimiser's records."""

from typing import Any

import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.diagnosis.optimiser_report import OptimiserReport
from jaxml.inference.fit_state import FitState
from jaxml.inference.robust import SamplingDesign
from jaxml.inference.row_summary import RowSummary
from jaxml.models.model import Model
from jaxml.parameters.layout import Layout
from jaxml.penalties.base import Penalty
from jaxml.problems.builders import ProblemSpec
from jaxml.problems.solution import Solution
from jaxml.runtime.arrays import Array
from jaxml.runtime.devices import DevicePlacement
from jaxml.solvers.monitor import SolverTrajectory
from jaxml.status import Status
from jaxml.storage.placeholders import StoredPartition, StoredPenalty, StoredPrior, StoredState
from jaxml.storage.records import Record, check_known_state, get_array, get_value

_STATE_FIELDS = (
    "spec partitions problems fixed_mask solution loglik nobs optimiser_report trajectory has_data "
    "row_summary _deferred later_covariance_factor member_penalties"
)
_SPEC_FIELDS = "model layout penalty prior dtype placement is_restricted"
_SOLUTION_FIELDS = (
    "position loss covariance_factor null_basis status step_count divergence_signs "
    "undetermined_mask nonregular_mask initial_position maximum_count has_diverged"
)
_DTYPES: dict[str, np.dtype] = {"float32": np.dtype(np.float32), "float64": np.dtype(np.float64)}


def encode_state(state: FitState) -> Record:
    """Return the sections `solution`, `objective`, `optimizer` and `trace`."""
    check_known_state(state, [FitState, StoredState], _STATE_FIELDS)
    check_known_state(state.spec, [ProblemSpec], _SPEC_FIELDS)
    prior = state.spec.prior
    return {
        "solution": _encode_solution(state),
        "objective": {
            "dtype": state.spec.dtype.name,
            "penalty": state.spec.penalty and _encode_penalty(state.spec.penalty),
            "member_penalties": list(map(_encode_penalty, _list_member_penalties(state))),
            "prior": None if prior is None else getattr(prior, "__name__", str(prior)),
        },
        "optimizer": state.optimiser_report and _encode_report(state.optimiser_report),
        "trace": state.trajectory and _encode_trajectory(state.trajectory),
    }


def decode_state(
    record: Record, model: Model, layout: Layout, empty_dataset: Dataset, row_summary: RowSummary
) -> StoredState:
    """Invert `encode_state`, given the `record` of the whole fit."""
    stored = record["solution"]
    objective = record["objective"]
    solution = _decode_solution(stored)
    member_count = len(solution.status)
    later_factor = None
    if not get_value(stored, "solver_formed_hessian", bool):
        later_factor = solution.covariance_factor
        solution = solution._replace(covariance_factor=later_factor[..., :0])
    member_penalties = tuple(map(_decode_penalty, objective["member_penalties"]))
    if len(member_penalties) not in (0, member_count):
        raise ValueError(f"member_penalties has {len(member_penalties)} of {member_count} entries")
    prior_name = objective["prior"]
    spec = ProblemSpec(
        model=model,
        layout=layout,
        penalty=objective["penalty"] and _decode_penalty(objective["penalty"]),
        prior=None if prior_name is None else StoredPrior(get_value(objective, "prior", str)),
        dtype=_DTYPES[objective["dtype"]],
        placement=DevicePlacement(),
        is_restricted=get_value(record, "restricted", bool) and not model.is_marginal,
    )
    is_grouped = record["batch"] is not None and get_value(record["batch"], "grouped", bool)
    partition: Any = StoredPartition(
        member_indices=np.arange(member_count),
        empty_dataset=empty_dataset,
        penalty=member_penalties[0] if member_penalties else None,
        source_row_indices=np.zeros((member_count, 0), int) if is_grouped else None,
    )
    return StoredState(
        spec=spec,
        partitions=[partition],
        problems=None,
        fixed_mask=get_array(stored, "fixed", "b", layout.size),
        solution=solution,
        loglik=get_array(stored, "loglik", "f", member_count),
        nobs=get_array(stored, "nobs", "fi", member_count),
        optimiser_report=record["optimizer"] and _decode_report(record["optimizer"], member_count),
        trajectory=record["trace"] and _decode_trajectory(record["trace"], solution),
        has_data=False,
        row_summary=row_summary,
        later_covariance_factor=later_factor,
        member_penalties=member_penalties,
    )


def encode_sampling(sampling: SamplingDesign, robust_factor: Array | None) -> Record:
    check_known_state(sampling, [SamplingDesign], "cluster_codes has_sampling_weights")
    return {
        "sampling_weights": sampling.has_sampling_weights,
        "cluster_counts": [
            np.asarray(codes.max(-1), np.int64)[..., None] + 1 for codes in sampling.cluster_codes
        ],
        "covariance_factor": robust_factor,
    }


def decode_sampling(record: Record, solution: Solution) -> tuple[SamplingDesign, Array | None]:
    """Invert `encode_sampling`. Of each clustering's codes, only the largest is restored."""
    largest_codes = []
    for counts in record["cluster_counts"]:
        shape = (1,) if np.ndim(counts) == 1 else (len(solution.status), 1)
        largest_codes.append(
            get_array({"cluster_counts": counts}, "cluster_counts", "i", *shape) - 1
        )
    sampling = SamplingDesign(tuple(largest_codes), get_value(record, "sampling_weights", bool))
    if record["covariance_factor"] is None:
        return sampling, None
    return sampling, get_array(record, "covariance_factor", "f", *solution.position.shape, None)


def _encode_solution(state: FitState) -> Record:
    solution = state.solution
    check_known_state(solution, [Solution], _SOLUTION_FIELDS)
    return {
        "status": solution.status,
        "position": solution.position,
        "initial_position": solution.initial_position,
        "fixed": state.fixed_mask,
        "covariance_factor": state.covariance_factor,
        "solver_formed_hessian": solution.covariance_factor.shape[-1] > 0,
        "null_basis": solution.null_basis,
        "divergence": solution.divergence_signs,
        "undetermined": solution.undetermined_mask,
        "nonregular": solution.nonregular_mask,
        "loss": solution.loss,
        "loglik": state.loglik,
        "nobs": state.nobs,
        "steps": solution.step_count,
        "distinct_maxima": solution.maximum_count,
        "optimizer_diverged": solution.has_diverged,
    }


def _decode_solution(record: Record) -> Solution:
    status = decode_status(record)
    member_count = len(status)
    position = get_array(record, "position", "f", member_count, None)
    shape = position.shape
    return Solution(
        position=position,
        loss=get_array(record, "loss", "f", member_count),
        covariance_factor=get_array(record, "covariance_factor", "f", *shape, None),
        null_basis=get_array(record, "null_basis", "f", *shape, None),
        status=status,
        step_count=get_array(record, "steps", "i", member_count),
        divergence_signs=get_array(record, "divergence", "if", *shape),
        undetermined_mask=get_array(record, "undetermined", "b", *shape),
        nonregular_mask=get_array(record, "nonregular", "b", *shape),
        initial_position=get_array(record, "initial_position", "f", *shape),
        maximum_count=get_array(record, "distinct_maxima", "i", member_count),
        has_diverged=get_array(record, "optimizer_diverged", "b", member_count),
    )


def decode_status(record: Record) -> Array:
    """Return the statuses of the section `solution`, which has at least one member."""
    status = get_array(record, "status", "i", None)
    if not len(status) or not np.isin(status, list(Status)).all():
        raise ValueError("status is empty, or has an unknown code")
    return status


def _list_member_penalties(state: FitState) -> list[Penalty]:
    if isinstance(state, StoredState):
        return list(state.member_penalties)
    penalties = {
        index: partition.penalty
        for partition in state.partitions
        if partition.penalty is not None
        for index in partition.member_indices.tolist()
    }
    return [penalties[index] for index in sorted(penalties)]


def _encode_penalty(penalty: Penalty) -> Record:
    return {
        "description": str(penalty),
        "shrinks": bool(penalty.has_shrinkage),
        "l1": not penalty.is_smooth,
    }


def _decode_penalty(record: Record) -> Penalty:
    return StoredPenalty(
        get_value(record, "description", str),
        get_value(record, "shrinks", bool),
        get_value(record, "l1", bool),
    )


def _encode_report(report: OptimiserReport) -> Record:
    check_known_state(report, [OptimiserReport], "has_loss_increased is_ill_conditioned is_network")
    return {
        "loss_increased": report.has_loss_increased,
        "ill_conditioned": report.is_ill_conditioned,
        "network": report.is_network,
    }


def _decode_report(record: Record, member_count: int) -> OptimiserReport:
    return OptimiserReport(
        has_loss_increased=get_array(record, "loss_increased", "b", member_count),
        is_ill_conditioned=get_array(record, "ill_conditioned", "b", member_count),
        is_network=get_array(record, "network", "b", member_count),
    )


def _encode_trajectory(trajectory: SolverTrajectory) -> Record:
    check_known_state(trajectory, [SolverTrajectory], "loss grad_norm position step_indices")
    return {
        "loss": trajectory.loss,
        "gradient_norm": trajectory.grad_norm,
        "position": trajectory.position,
        "steps": trajectory.step_indices,
    }


def _decode_trajectory(record: Record, solution: Solution) -> SolverTrajectory:
    member_count, coordinate_count = solution.position.shape
    loss = get_array(record, "loss", "f", member_count, None)
    step_indices = get_array(record, "steps", "i", None)
    shape = member_count, len(step_indices), coordinate_count
    return SolverTrajectory(
        loss=loss,
        grad_norm=get_array(record, "gradient_norm", "f", *loss.shape),
        position=get_array(record, "position", "f", *shape),
        step_indices=step_indices,
    )
