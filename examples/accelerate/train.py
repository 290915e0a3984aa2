"""Fit a line with Hugging Face Accelerate. Each rank sees its own part of the data."""

import os

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

# Without a GPU, Accelerate joins the other ranks only when it is told to use the CPU.
accelerator = Accelerator(cpu=not torch.cuda.is_available())

torch.manual_seed(0)
inputs = torch.randn(256, 1)
model = torch.nn.Linear(1, 1)
model, optimizer, loader = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), lr=0.1),
    DataLoader(TensorDataset(inputs, 3 * inputs + 1 + torch.randn(256, 1) / 10), batch_size=16),
)

for _ in range(5):
    for x, y in loader:
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
        optimizer.step()

ranks = accelerator.gather(torch.tensor([accelerator.process_index], device=accelerator.device))
print(f"ranks {ranks.tolist()} slope {accelerator.unwrap_model(model).weight.item():.6f}")
accelerator.save_model(model, os.environ["TRAINCTL_OUTPUT_DIR"])
accelerator.end_training()
