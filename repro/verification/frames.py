"""Convert rows and judgements to pandas DataFrames, with one DataFrame row per table cell."""

from collections.abc import Sequence
from dataclasses import fields

import pandas as pd

from repro.core.types import format_row_label, get_row_sort_key
from repro.verification.verdict import Judgement, Row


def build_row_frame(rows: Sequence[Row]) -> pd.DataFrame:
    """Return a column for each `Row` field, plus `row` (the object), `sampler` and `label`.

    `label` is a categorical in the row order of the paper's table. The other columns have dtype
    object, so that None (not recorded) stays distinct from NaN (a failed measurement).
    """
    frame = pd.DataFrame(
        [vars(row) | {"row": row, "sampler": row.cell.sampler} for row in rows],
        columns=[*(field.name for field in fields(Row)), "row", "sampler"],
        dtype=object,
    )
    labels = {eta: format_row_label(eta) for eta in sorted({*frame["eta"]}, key=get_row_sort_key)}
    frame["label"] = pd.Categorical(
        [labels[row.eta] for row in rows], [*dict.fromkeys(labels.values())], ordered=True
    )
    return frame


def build_judgement_frame(judgements: Sequence[Judgement]) -> pd.DataFrame:
    """Return `build_row_frame`, plus `judgement` (the object), `paper_fid` and `verdict`."""
    judgement_columns = pd.DataFrame(
        [(judgement, judgement.paper_fid, judgement.verdict) for judgement in judgements],
        columns=["judgement", "paper_fid", "verdict"],
        dtype=object,
    )
    return build_row_frame([judgement.row for judgement in judgements]).join(judgement_columns)
