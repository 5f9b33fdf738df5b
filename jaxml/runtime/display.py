"""Formatting of tables as plain text and as escaped HTML."""

import math
from collections.abc import Sequence
from html import escape

TableRow = Sequence[str]


def format_number(value: float, digit_count: int = 6) -> str:
    """Format `value` with `digit_count` significant digits, or as "-" if it is NaN."""
    return "-" if math.isnan(value) else f"{value:.{digit_count}g}"


def format_text_table(rows: Sequence[TableRow]) -> str:
    """Return a text table with the first column left-aligned and the others right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )


def format_html_table(rows: Sequence[TableRow], header: TableRow = ()) -> str:
    """Return an HTML table with every entry escaped."""

    def format_row(row: TableRow, tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(entry)}</{tag}>" for entry in row) + "</tr>"

    header_html = format_row(header, "th") if header else ""
    body_html = "".join(format_row(row, "td") for row in rows)
    return f"<table>{header_html}{body_html}</table>"
