"""Accuracy of networks that are trained here, on five folds of MNIST's test images."""

from collections.abc import Callable
from functools import partial
from typing import Any

import bitlathe
import torch
from torch import nn

from bench.onnx_support import digits
from bench.support import Options, best_seconds, print_table

FOLDS = 5
EPOCHS = 4


def convolutional() -> Any:
    def stage(inputs: int, outputs: int) -> list[Any]:
        layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [layer, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    head = [nn.Flatten(), nn.Linear(64 * 9, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*stage(1, 16), *stage(16, 32), *stage(32, 64), *head)


class RowReader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(28, 128, batch_first=True), nn.Linear(128, 10)

    def forward(self, images: Any) -> Any:
        return self.head(self.lstm(images[:, 0])[0][:, -1])


def trained(model: Any, images: Any, labels: Any) -> Any:
    optimizer = torch.optim.Adam(model.parameters())
    batches = [it for _ in range(EPOCHS) for it in torch.randperm(len(images)).split(64)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def row(name: str, make: Callable[[], Any], images: Any, labels: Any) -> list[str]:
    right = torch.zeros(3)
    for fold in range(FOLDS):
        torch.manual_seed(fold)
        held_out = torch.arange(len(images)) % FOLDS == fold
        model = trained(make(), images[~held_out], labels[~held_out])
        # Every layer, so that none keeps the accuracy by staying in float.
        quantize = partial(bitlathe.quantize, model, only_faster=False)
        models = model, quantize(), quantize(calibration=images[~held_out][:512])
        with torch.no_grad():
            guesses = torch.stack([it(images[held_out]).argmax(1) for it in models])
        right += (guesses == labels[held_out]).sum(1)
    with torch.no_grad():
        before, after = (best_seconds(partial(it, images[:64]), 20) for it in models[::2])
    return [name, *(f"{it / len(images):.2%}" for it in right), f"{before / after:.2f}x"]


def run(options: Options) -> None:
    images, labels = map(torch.tensor, digits(options))
    networks: dict[str, Callable[[], Any]] = {"convolutional": convolutional, "LSTM": RowReader}
    print_table(
        ["accuracy", "float", "int8", "int8, calibrated", "its speed on 64 images"],
        (
            row(name, it, images, labels.long())
            for name, it in networks.items()
            if options.wants(name)
        ),
    )
