"""skops files, which hold a scikit-learn model and list the types that reading them would build."""

import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from extractlab.models.files import importing, reading, untrusted
from extractlab.models.formats.interface import ModelFile, ModelFormat, ModelObject, ModelSource
from extractlab.models.options import ModelOptions
from extractlab.models.portable import importable

# Not on skops' list, though they are only the fitted state of these libraries' own models.
_FITTED_STATE = re.compile(
    r"""sklearn\.(
        neural_network\._stochastic_optimizers\.\w+Optimizer
        | tree\._tree\.Tree
        | ensemble\._hist_gradient_boosting\.(predictor\.TreePredictor|binning\._BinMapper)
        | _loss\.(_loss|loss|link)\.\w+
        | utils\.(validation\.check_array|_bunch\.Bunch)
        | neighbors\.(_kd_tree\.KDTree|_ball_tree\.BallTree) | metrics\._dist_metrics\.\w+Distance(32|64)?
        | calibration\._(CalibratedClassifier|SigmoidCalibration|TemperatureScaling)
        | compose\._column_transformer\.(make_column_selector|_RemainderColsList)
        | feature_selection\._(univariate_selection\.(f_classif|chi2)|mutual_info\.mutual_info_classif)
        | metrics\._(scorer\._\w*Scorer|(classification|ranking)\.\w+_(score|loss))
        | model_selection\._split\.\w+(Fold|Split)
    )
    | numpy\.dtype | functools\.partial | collections\.OrderedDict
    | xgboost\.(core\.Booster|sklearn\.XGB(RF)?Classifier)
    | lightgbm\.(basic\.Booster|sklearn\.LGBMClassifier)
    """,
    re.VERBOSE,
)


def foreign_types(data: bytes) -> list[str]:
    """The types in a skops file that could run code of its author's choice."""
    from skops import io

    return [name for name in io.get_untrusted_types(data=data) if not _FITTED_STATE.fullmatch(name)]


def from_skops(data: bytes) -> Any:
    """What a skops file holds, whatever its types."""
    from skops import io

    return io.loads(data, trusted=io.get_untrusted_types(data=data))


class SkopsFormat(ModelFormat):
    """A skops file needs trust only for types that neither skops nor the list above vouches for.

    An MLflow model lists types to trust, but that list comes with the file, so it is not consulted.
    """

    name = "skops"
    file_type = "skops"

    def recognises(self, source: ModelSource) -> bool:
        return isinstance(source, ModelFile) and source.has_member("schema.json")

    def load(self, source: ModelFile, options: ModelOptions) -> ModelObject:
        path = source.path
        with reading(path, "a skops file"):
            if (unknown := foreign_types(data := path.read_bytes())) and not options.trust_pickle:
                what = f"a skops file with types that skops does not vouch for ({', '.join(unknown[:3])})"
                raise untrusted(path, what, "")
            with importable(Path()) if options.trust_pickle else nullcontext(), importing(path):
                return ModelObject(from_skops(data), path)
