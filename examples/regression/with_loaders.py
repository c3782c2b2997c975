"""A plain PyTorch script, with a call of `harness.fit` where its loop was."""

import torch
from torch.utils.data import DataLoader
from waves import Net, Waves

import harness
from harness.data import Loaders
from harness.schedules import Cosine
from harness.tasks import Regression

torch.manual_seed(0)
model = Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
train_loader = DataLoader(Waves(512, noise=0.02), batch_size=32, shuffle=True, drop_last=True)
val_loader = DataLoader(Waves(100), batch_size=50)

# for epoch in range(40):
#     for x, y in train_loader:
#         optimizer.zero_grad()
#         torch.nn.functional.mse_loss(model(x), y).backward()
#         optimizer.step()
harness.fit(
    model=model,
    optimizer=optimizer,
    schedule=Cosine(),
    data=Loaders(train=train_loader, val=val_loader),
    task=Regression(),
    trainer=harness.Trainer(duration="40ep"),
    folder="outputs/loaders",
)
