"""A hand-written loop with one span of its own. To trace it:  OTEL_TRAIN=1 python examples/plain_loop.py"""

import torch

import otel_train

model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256))
optimizer = torch.optim.AdamW(model.parameters())

for batch in torch.utils.data.DataLoader(torch.randn(4096, 256), batch_size=256):
    with otel_train.span("augment", "noise") as span:
        noisy = batch + 0.1 * torch.randn_like(batch)
        span.set_attribute("noisy.std", noisy.std())
    torch.nn.functional.mse_loss(model(noisy), batch).backward()
    optimizer.step()
    optimizer.zero_grad()
