"""Opens a model on rows that are already as it takes them."""

from extractlab.data.dataset import Data
from extractlab.workflows.models import fit_model, read_model


def open_model(source, options, rows):
    model = read_model(source, options)
    return model.fit(options, None) if rows is None else fit_model(model, options, Data(rows))
