"""The `DataEncoder` of a formula fit, implemented with a `FrameEncoder` and `FittedRows`."""

__lazy_modules__ = ["jaxml.formula.variables", "jaxml.mixed.new_rows", "jaxml.results.variables"]

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from jaxml.estimation.validation import ValidatedData
from jaxml.formula.encoder import FrameEncoder
from jaxml.formula.fitted_rows import FittedRows, create_unshared_rows
from jaxml.formula.frames import Frame, encode_group_keys
from jaxml.formula.training import TrainingData
from jaxml.formula.variables import build_formula_variables
from jaxml.mixed.new_rows import GroupedRows
from jaxml.parameters.layout import Layout
from jaxml.results.encoder import DataEncoder, RegressionTerm
from jaxml.results.equivalence import are_equivalent
from jaxml.results.variables import EffectVariables
from jaxml.runtime.arrays import Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class FormulaEncoder(DataEncoder):
    """An encoder that names parameters after design columns and reads new data from frames."""

    frame_encoder: FrameEncoder
    fitted_rows: FittedRows

    def get_parameter_indices(self) -> dict[str, Array]:
        return self.frame_encoder.get_parameter_indices(super().get_parameter_indices())

    def get_parameter_labels(self, parameter_indices: Iterable[int] | None = None) -> list[str]:
        labels = self.frame_encoder.get_parameter_labels(DataEncoder.get_parameter_indices(self))
        if parameter_indices is None:
            parameter_indices = range(self.layout.constrained_size)
        return [
            labels.get(index) or DataEncoder.get_parameter_labels(self, [index])[0]
            for index in parameter_indices
        ]

    def unflatten_params(self, flat_values: Array) -> dict[str, Any]:
        return self.unflatten_to_dict(flat_values)

    def unflatten_to_dict(self, flat_values: Array) -> dict[str, Any]:
        return {
            name: flat_values[..., indices][()]
            for name, indices in self.get_parameter_indices().items()
        }

    def encode_new_data(self, *data: Any, **keywords: Any) -> tuple[Any, ...]:
        return self.frame_encoder.encode_new_data(_read_new_frame(data), keywords)

    def get_regression_terms(self) -> dict[str, RegressionTerm]:
        """Return the terms by name. Terms from `formulas=` have their coefficients' prefix."""
        terms = {}
        designs = self.frame_encoder.designs
        for predictor, design in zip(self.model.predictors, designs, strict=True):
            for term in design.terms:
                name = predictor.coef_name.removesuffix("coef") + ":".join(term.factor_texts)
                terms[name] = RegressionTerm(
                    predictor.coef_name, term.column_indices, frozenset(term.factor_texts)
                )
        return terms

    def build_effect_variables(
        self, covariates: Sequence[Array], at: Mapping[str, Any], row_indices: Array | None
    ) -> EffectVariables:
        predictors = self.model.get_covariate_call_options()[0]
        covariate_indices = (predictor.design_index for predictor in predictors)
        designs = dict(zip(covariate_indices, self.frame_encoder.designs, strict=True))
        columns = {}
        for name in self.frame_encoder.design_variable_names:
            if any(len(design.find_dependent_columns(name)) for design in designs.values()):
                column = self.fitted_rows.get_column(name)
                if row_indices is not None:
                    column = column.take_rows(row_indices)
                columns[name] = column.widen_floats()
        return build_formula_variables(designs, columns, covariates, at)

    def read_member_labels(self, *data: Any) -> Any:
        if self.frame_encoder.by_names and data:
            return self.frame_encoder.encode_new_members(Frame(data[0]))
        return None

    def get_key_names(self, keys: Any) -> tuple[str, ...]:
        return self.fitted_rows.get_key_names(keys)

    def has_different_rows(self, other: DataEncoder) -> bool:
        """Also compare the frames: the dropped rows, and columns whose missing masks differ."""
        if not isinstance(other, FormulaEncoder):
            return super().has_different_rows(other)
        rows = self.fitted_rows
        other_rows = other.fitted_rows
        is_same_size = rows.frame_row_count == other_rows.frame_row_count
        if is_same_size and not np.array_equal(rows.row_indices, other_rows.row_indices):
            return True
        names = {
            *self.frame_encoder.design_variable_names,
            *other.frame_encoder.design_variable_names,
        }
        shared_names = [
            name for name in names if rows.has_column(name) and other_rows.has_column(name)
        ]
        column_pairs = [
            (rows.get_column(name), other_rows.get_column(name)) for name in shared_names
        ]
        mismatched_pairs = [
            (left, right)
            for left, right in column_pairs
            if np.any(left.missing_mask != right.missing_mask)
        ]
        # If one frame only imputes missing values of the other, the observed values are equal
        # and the unmatched missing values are all in the same frame.
        has_different_values = any(
            left.levels == right.levels
            and np.any((left.values != right.values) & ~left.missing_mask & ~right.missing_mask)
            for left, right in mismatched_pairs
        )
        missing_sides = {
            bool(left.missing_mask[left.missing_mask != right.missing_mask][0])
            for left, right in mismatched_pairs
        }
        return has_different_values or len(missing_sides) > 1 or super().has_different_rows(other)

    def has_same_rows(self, other: DataEncoder) -> bool:
        return isinstance(other, FormulaEncoder) and are_equivalent(
            self.fitted_rows, other.fitted_rows
        )

    def drop_rows(self) -> DataEncoder:
        return dataclasses.replace(self, row_count=0, fitted_rows=create_unshared_rows())

    def get_encoding(self) -> Any:
        frame_encoder = self.frame_encoder
        expression_maps = [design.fitted_expressions for design in frame_encoder.designs]
        states = [
            {
                text: (
                    fitted.expression.text,
                    fitted.levels,
                    fitted.reference_level,
                    fitted.state.transform_states,
                    fitted.state.cached_aggregates,
                )
                for text, fitted in expressions.items()
            }
            for expressions in (*expression_maps, frame_encoder.argument_expressions)
        ]
        return states, frame_encoder.by_names

    def get_row_labels(self) -> Any:
        return self.fitted_rows.get_index()

    def align_cluster_labels(self, values: Any) -> Any:
        """Return cluster codes from column names, or from labels of the frame's or fitted rows."""
        keys = self.fitted_rows.read_keys("cluster", values)
        for key in keys:
            if key.missing_mask.any():
                raise key.create_value_error(key.missing_mask, "every fitted row needs its cluster")
        return encode_group_keys(keys)[1]

    def get_data_names(self) -> list[str]:
        argument_texts = {
            name: fitted_expression.expression.text
            for name, fitted_expression in self.frame_encoder.argument_expressions.items()
        }
        names = [argument_texts.get(name, name) for name in super().get_data_names()]
        names[self.model.response] = self.frame_encoder.response_text
        return names

    def get_source_row_indices(self, row_indices: Array | None) -> Array:
        frame_row_indices = self.fitted_rows.row_indices
        return frame_row_indices if row_indices is None else frame_row_indices[row_indices]

    def get_summary_header(self) -> list[tuple[str, str]]:
        return [*super().get_summary_header(), ("Formula", self.frame_encoder.formula)]


def create_formula_encoder(
    training_data: TrainingData, validated_data: ValidatedData, layout: Layout
) -> FormulaEncoder:
    """The `EncoderFactory` of a formula fit, once `training_data` is bound."""
    return FormulaEncoder(
        model=validated_data.model,
        layout=layout,
        row_count=validated_data.row_count,
        classes=training_data.frame_encoder.classes,
        dropped_row_count=training_data.fitted_rows.dropped_count,
        frame_encoder=training_data.frame_encoder,
        fitted_rows=training_data.fitted_rows,
    )


def encode_grouped_frame(
    encoder: DataEncoder, data: Sequence[Any], named_data: dict[str, Any], needs_groups: bool
) -> GroupedRows:
    """The `GroupedRowEncoder` of a formula fit, whose frame has the grouping columns."""
    frame_encoder = cast(FormulaEncoder, encoder).frame_encoder
    frame = _read_new_frame(data)
    covariates = frame_encoder.encode_new_data(frame, named_data)
    return covariates, frame_encoder.encode_new_groups(frame) if needs_groups else []


def _read_new_frame(data: Sequence[Any]) -> Frame:
    if len(data) != 1:
        raise ValueError("a formula fit takes one frame of new rows; give the rest by keyword")
    return Frame(data[0])
