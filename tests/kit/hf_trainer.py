"""Hugging Face's Trainer on a tiny model. Its first attempt stalls, and chatters, after step 12."""

import os
import time

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

OUTPUT = os.environ["TRAINCTL_OUTPUT_DIR"]


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def forward(self, x, labels):
        time.sleep(0.11 if self.training else 0.02)  # tqdm draws ten times a second at most.
        return {"loss": ((self.layer(x) - labels) ** 2).mean()}


class Stall(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        while state.global_step == 12 and os.environ["TRAINCTL_ATTEMPT"] == "0":
            trainer.evaluate()


rows = [{"x": torch.tensor([n / 60]), "labels": torch.tensor([n / 20])} for n in range(60)]
settings = TrainingArguments(
    OUTPUT,
    max_steps=20,
    logging_steps=2,
    save_steps=8,
    eval_strategy="steps",
    eval_steps=5,
    per_device_eval_batch_size=2,
    use_cpu=True,
    report_to=[],
)
trainer = Trainer(Line(), settings, train_dataset=rows, eval_dataset=rows, callbacks=[Stall()])
trainer.evaluate()
trainer.train(resume_from_checkpoint=get_last_checkpoint(OUTPUT))
trainer.evaluate()
