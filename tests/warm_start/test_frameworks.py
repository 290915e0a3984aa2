"""Real trainers, whose second attempt must see and reach the same, warm or cold."""

import re
import shutil

import pytest

from kit.places import EXAMPLES
from warm_start.drill import FAIL_ON_CUE, READY, differences

pytestmark = [pytest.mark.examples, pytest.mark.timeout(900)]

TRAINER = """
import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
config = GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (64, 16))]
args = TrainingArguments(
    output_dir=os.environ["TRAINCTL_OUTPUT_DIR"], max_steps=5, use_cpu=True, disable_tqdm=True
)
result = Trainer(GPT2LMHeadModel(config), args, train_dataset=data).train()
print("final loss", result.training_loss)
"""


@pytest.mark.parametrize("name", ["tiny-gpt", "accelerate", "lightning", "trainer"])
def test_the_same_loss_and_the_same_view(drill, libraries, name):
    if name == "trainer":
        drill.box.write("train.py", TRAINER)
    else:
        shutil.copytree(EXAMPLES / name, drill.box.project, dirs_exist_ok=True)
    drill.copy_view()
    program = (drill.box.project / "train.py").read_text()
    program = program.replace("from __future__ import annotations", "")
    # Each attempt of tiny-gpt goes ten steps further, from its checkpoint.
    further = "sys.argv += ['--steps', str(10 + 10 * int(os.environ['TRAINCTL_ATTEMPT']))]; main()"
    program = program.replace("sys.exit(main())", further)
    program = f"import view\nview.show('0 first line')\n{program}\nview.show('1 last line')\n"
    drill.box.write("t.py", program + FAIL_ON_CUE)

    def second_attempt(warm_start):
        drill.start(nodes=2, warm_start=warm_start, stop={"grace": "1s"})
        drill.await_log(READY if warm_start else "] step 1\n", 2)
        log = drill.finish()
        assert log.count("starts warm") == 2 * warm_start
        assert drill.notes() == []
        return sorted(re.findall(r"(?:slope|final loss) (\S+)", log)), drill.views(1)

    (warm_losses, warm_views), (losses, views) = second_attempt(True), second_attempt(False)
    assert losses and warm_losses == losses
    assert len(views) == 4
    assert differences(warm_views, views) == []
