"""Measuring a quantized model, and sparing the fewest layers that meet the user's target."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from bitlathe import _core
from bitlathe._errors import Error
from bitlathe.nn._batches import Batch, count_samples, first_samples
from bitlathe.nn._float_kernel import FloatKernel
from bitlathe.nn._units import Unit

Metric = Callable[..., Any]
# Ranking the layers takes dozens of trials, and a few samples do that well enough.
_RANKING_SAMPLES = 8
_MOST_COMPARED = 64


@contextmanager
def in_float(units: Iterable[Unit]) -> Iterator[list[FloatKernel]]:
    stand_ins = [FloatKernel(*part) for unit in units for part in unit.parts()]
    for it in stand_ins:
        it.layer._kernel = it
    try:
        yield stand_ins
    finally:
        for it in stand_ins:
            it.layer._refresh()


def outputs_of(model: torch.nn.Module, batch: Batch) -> list[torch.Tensor]:
    # A model that draws random numbers must draw the same ones each time.
    torch.default_generator.manual_seed(0)
    return [it for it in tree_leaves(batch.run(model)) if torch.is_tensor(it)]


def takes_outputs(metric: Metric | None) -> bool:
    """Whether it is `metric(outputs, targets)`, and not `metric(model)`."""
    if metric is None:
        return False
    parameters = inspect.signature(getattr(metric, "forward", metric)).parameters.values()
    by_position = [it for it in parameters if it.kind <= it.VAR_POSITIONAL]
    if isinstance(metric, torch.nn.Module):
        return True
    return sum(it.default is it.empty for it in by_position) >= 2


class Judge:
    """Holds a model to what it gave at first, on some batches."""

    def __init__(self, model: torch.nn.Module, batches: Sequence[Batch], metric: Metric | None):
        self.batches, self.metric = batches, metric
        self.wanted = [outputs_of(model, it) for it in first_samples(batches, _MOST_COMPARED)]
        self.float_score = self.score(model) if metric else math.nan

    def error(self, model: torch.nn.Module, samples: int = _MOST_COMPARED) -> float:
        """Of the worst output: the relative RMSE of floats, or the share of others that differ."""
        sums: dict[int, torch.Tensor] = {}
        for batch, wanted in zip(first_samples(self.batches, samples), self.wanted, strict=False):
            for i, (old, new) in enumerate(zip(wanted, outputs_of(model, batch), strict=False)):
                if new.shape != old.shape:
                    lost, total = abs(new.numel() - old.numel()), old.numel()
                elif old.is_floating_point():
                    # Where the float model gives no number, there is nothing to keep.
                    kept = old.isfinite()
                    lost = (new[kept].double() - old[kept]).square().sum()
                    total = old[kept].double().square().sum()
                else:
                    lost, total = (new != old).sum(), old.numel()
                sums[i] = sums.get(i, 0) + torch.tensor([float(lost), float(total)]).double()
        errors = [
            float(lost / total) ** (0.5 if self.wanted[0][i].is_floating_point() else 1)
            for i, (lost, total) in sums.items()
            if lost != 0
        ]
        return max((math.inf if math.isnan(it) else it for it in errors), default=0.0)

    def score(self, model: torch.nn.Module) -> float:
        assert self.metric is not None
        if takes_outputs(self.metric):
            parts = (it.size * float(self.metric(it.run(model), it.target)) for it in self.batches)
            score = sum(parts) / count_samples(self.batches)
        else:
            score = float(self.metric(model))
        if math.isnan(score) and not hasattr(self, "float_score"):
            raise Error("the metric gives NaN for the float model")
        return score

    def loss(self, model: torch.nn.Module) -> float:
        return self.float_score - self.score(model) if self.metric else self.error(model)

    def meets(self, model: torch.nn.Module, max_error: float) -> bool:
        """With room for other samples to do worse. A metric of the model has data of its own."""
        if self.metric is None or takes_outputs(self.metric):
            max_error = _core.error_to_aim_at(max_error, count_samples(self.batches))
        # A score that moves in steps of the limit itself must not fail by float rounding.
        return self.loss(model) <= max_error + 1e-9


def find_culprits(
    model: torch.nn.Module,
    units: Sequence[Unit],
    judge: Judge,
    max_error: float,
    sparing: Callable[[list[Unit]], Any] = in_float,
) -> list[tuple[Unit, float]]:
    """Each with its error alone. Within `sparing`, those units are in float or at more bits."""

    def error_of(quantized: Sequence[int]) -> float:
        with in_float([unit for i, unit in enumerate(units) if i not in quantized]):
            # An error ranks layers better than a score does, which moves in steps.
            has_outputs = judge.wanted and judge.wanted[0]
            return judge.error(model, _RANKING_SAMPLES) if has_outputs else judge.loss(model)

    def is_met(spared: Sequence[int]) -> bool:
        with sparing([units[i] for i in spared]):
            return judge.meets(model, max_error)

    return [(units[i], error) for i, error in _core.find_culprits(len(units), error_of, is_met)]
