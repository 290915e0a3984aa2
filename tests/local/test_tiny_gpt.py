import re
import shutil

import pytest

pytestmark = pytest.mark.examples


def test_the_loss_falls_with_the_compiled_helper(tiny_gpt_output):
    losses = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", tiny_gpt_output)]
    assert len(losses) == 40
    assert losses[-1] < losses[0] / 2
    helper = "C" if shutil.which("cc") and shutil.which("make") else "Python"
    assert f"using the {helper} helper" in tiny_gpt_output
