"""`extractlab.extract` for a function of DataFrames: from a frame to an attacker's rows, and the copy."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from extractlab.attacks.recovery import Extraction
from extractlab.data.loading import read_data
from extractlab.rows.descriptions import ANY_TABLE, TableInput
from extractlab.rows.tables import Table


@dataclass(frozen=True)
class TableCopy(Extraction):
    """A copy of a function of DataFrames. Its `model` takes the numbers for the `table`'s cells."""

    table: Table = field(kw_only=True)

    def predict_proba(self, frame: pd.DataFrame) -> NDArray[np.float64]:
        """The copy's probabilities, (n, K), for n rows that have the columns of the example rows."""
        _, x = coded_rows(frame, TableInput.of_codes(self.table))
        with torch.no_grad():
            return np.asarray(self.model(x).softmax(dim=1))


def coded_rows(frame: pd.DataFrame, takes: TableInput = ANY_TABLE) -> tuple[Table, Tensor]:
    """The frame's columns, and its rows as numbers, (n, d)."""
    rows = read_data((frame, None), labelled=False).fit(takes).rows
    assert isinstance(rows.inputs, Table)
    return rows.inputs, rows.x.contiguous()
