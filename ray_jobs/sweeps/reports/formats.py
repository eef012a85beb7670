"""Sets a report as plain text, Markdown, LaTeX and CSV. Users' text stays text in each."""

from __future__ import annotations

import csv
import io
import re
import textwrap
from collections.abc import Sequence

from data_io.writers import as_text
from detectors.evaluation.metrics import Scores
from ray_jobs.sweeps.reports.rows import Row, Spread
from ray_jobs.sweeps.reports.tables import COMPARED, Table
from ray_jobs.terminal import printable

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after \\ they would be its arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def plain(tables: Sequence[Table]) -> str:
    lines = []
    for table in tables:
        rows = [list(map(_one_line, row)) for row in (table.headings, *table.rows)]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines += [*textwrap.wrap(_one_line(f"{table.title}. {table.note}"), 100), ""]
        lines += [*("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows), ""]
    return "\n".join(lines)


def markdown(title: str, tables: Sequence[Table]) -> str:
    def text(cell: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&#~$]|:(?=//)|(?<=www)\.|@", r"\\\g<0>", _one_line(cell))

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(text, cells))} |"

    parts = [f"# {text(title)}"]
    for table in tables:
        rule = "|---|" + "--:|" * (len(table.headings) - 1)
        parts += [
            f"## {text(table.title)}",
            "\n".join([line(table.headings), rule, *map(line, table.rows)]),
            text(table.note),
        ]
    return "\n\n".join(filter(None, parts)) + "\n"


def latex(title: str, tables: Sequence[Table]) -> str:
    """Needs the booktabs package."""

    def text(cell: str) -> str:
        return _one_line(cell).translate(str.maketrans(_LATEX))

    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(text, cells)) + r" \\"

    lines = []
    for table in tables:
        lines += [r"\begin{table}\centering", rf"\caption{{{text(f'{title}: {table.title}. {table.note}')}}}"]
        lines += [rf"\begin{{tabular}}{{l{'r' * (len(table.headings) - 1)}}}", r"\toprule", line(table.headings)]
        lines += [r"\midrule", *map(line, table.rows), r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def comma_separated(rows: Sequence[Row]) -> str:
    """Unrounded fractions: a line for each variant, with `class` empty,
    and then one for each of its classes.
    """

    def figures(spreads: dict[str, Spread]) -> dict[str, object]:
        return {f"{key}_{part}": getattr(spread, part) for key, spread in spreads.items() for part in ("mean", "std")}

    differences = [(key, part) for key in COMPARED for part in ("mean", "low", "high", "within_noise")]
    columns = ["variant", "class", "n", *(f"{key}_{part}" for key in Scores.model_fields for part in ("mean", "std"))]
    columns += [*(f"{key}_difference_{part}" for key, part in differences), "parameters", "gflops", "fps"]
    columns += [f"validation_{key}_{part}" for key in COMPARED for part in ("mean", "std")]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    for row in rows:
        first = {"variant": as_text(row.name), "n": len(row.seeds)}
        compared = {
            f"{key}_difference_{part}": getattr(row.difference.get(key), part, None) for key, part in differences
        }
        cost = {**row.cost.model_dump(include={"parameters", "gflops"}), "fps": row.fps} if row.cost else {}
        validation = {f"validation_{key}": row.validation[key] for key in COMPARED if row.validation}
        writer.writerow(first | figures(row.metrics) | compared | cost | figures(validation))
        writer.writerows(first | {"class": as_text(name)} | figures(own) for name, own in row.per_class.items())
    return text.getvalue()
