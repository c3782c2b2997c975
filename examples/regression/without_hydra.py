"""The run of conf/experiment/waves.yaml, as a script that calls `harness.fit`."""

import torch
from waves import Net, Waves

import harness
from harness.data import Datasets
from harness.schedules import Cosine
from harness.tasks import Regression

torch.manual_seed(0)
model = Net()
result = harness.fit(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=0.03),
    schedule=Cosine(),
    data=Datasets(train=Waves(512, noise=0.02), val=Waves(100), batch_size=32),
    task=Regression(),
    trainer=harness.Trainer(duration="40ep"),
    folder="outputs/waves",
)
print(result.metrics)
