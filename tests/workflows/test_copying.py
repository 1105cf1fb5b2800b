import json

from torch import nn

from extractlab.analysis.wording import describe_alignment, describe_copy
from extractlab.models.synthetic import balanced
from extractlab.models.victim import Victim
from extractlab.progress import Progress
from extractlab.workflows.copying import CopySettings, copy_victim


def test_a_curved_victim_is_recorded_as_not_tested(tmp_path):
    first, _, last = balanced((8, 6, 3), 0)
    victim = Victim(nn.Sequential(first, nn.Tanh(), last), "tanh")
    copy = copy_victim(victim, None, None, CopySettings(0, 50_000, 0), tmp_path, Progress())
    assert json.loads(copy.record_path.read_text())["modelled"] is False
    assert "not tested by cryptanalytic extraction" in describe_copy(copy.record)
    assert describe_alignment(copy.record) == []
