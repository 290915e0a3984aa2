"""Fit a line with Lightning. Each rank sees its own part of the data."""

import os

import lightning
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.utils.data import DataLoader, TensorDataset


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        x, y = batch
        return torch.nn.functional.mse_loss(self.layer(x), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_end(self):
        ranks = self.all_gather(torch.tensor([self.global_rank])).flatten()
        print(f"ranks {ranks.tolist()} slope {self.layer.weight.item():.6f}")


torch.manual_seed(0)
inputs = torch.randn(256, 1)
data = TensorDataset(inputs, 3 * inputs + 1 + torch.randn(256, 1) / 10)

trainer = lightning.Trainer(
    accelerator="cuda" if torch.cuda.is_available() else "cpu",
    strategy="ddp",
    # Lightning must be told the job's shape. It takes the ranks from torchrun's variables.
    num_nodes=int(os.environ["TRAINCTL_NNODES"]),
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    plugins=[TorchElasticEnvironment()],
    default_root_dir=os.environ["TRAINCTL_OUTPUT_DIR"],
    max_epochs=5,
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Line(), DataLoader(data, batch_size=16))
