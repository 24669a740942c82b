"""Calibration data as users have it, turned into calls of a model and shared out."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from bitlathe._errors import Error

# Reading stops at either.
MOST_SAMPLES = 8192
MOST_BYTES = 1 << 30
_MOST_FITTING = 512
_MOST_MEASURED = 64
_LARGEST_PIECE = 32
_TARGET_KEYS = ("labels", "label", "target", "targets")


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any = None

    def run(self, model: torch.nn.Module) -> Any:
        # Copies, as a model may change its inputs.
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, (self.args, self.kwargs))
        return model(*args, **kwargs)

    def tensors(self) -> list[torch.Tensor]:
        return [it for it in tree_leaves(tuple(self)) if torch.is_tensor(it)]

    @property
    def size(self) -> int:
        return next((len(it) for it in self.tensors() if it.ndim), 1)

    def pieces(self, most: int) -> list["Batch"]:
        """Cut along the first axis, if every tensor has that in common."""
        if any(not it.ndim or len(it) != self.size for it in self.tensors()):
            return [self]
        return [
            Batch(*tree_map_only(torch.Tensor, lambda it, at=at: it[at : at + most], tuple(self)))
            for at in range(0, self.size, most)
        ]


def count_samples(batches: Iterable[Batch]) -> int:
    return sum(batch.size for batch in batches)


def first_samples(batches: Sequence[Batch], count: int) -> Sequence[Batch]:
    """The fewest batches that have as many."""
    totals = np.cumsum([batch.size for batch in batches])
    return batches[: int(np.searchsorted(totals, count)) + 1]


class _Reader:
    """Goes by the parameters of the model's `forward`."""

    def __init__(self, model: torch.nn.Module, needs_targets: bool) -> None:
        parameters = inspect.signature(model.forward).parameters.values()
        kinds = {it.kind for it in parameters}
        by_position = [it for it in parameters if it.kind <= it.POSITIONAL_OR_KEYWORD]
        self.required = max(sum(it.default is it.empty for it in by_position), 1)
        self.most = np.inf if inspect.Parameter.VAR_POSITIONAL in kinds else len(by_position)
        self.names = {it.name for it in parameters}
        self.takes_any_name = inspect.Parameter.VAR_KEYWORD in kinds
        self.needs_targets = needs_targets

    def items(self, data: Any) -> Iterator[Any]:
        if isinstance(data, str | bytes) or not isinstance(data, Iterable):
            raise Error(
                "a model's calibration is a DataLoader, or tensors, tuples or dicts of its inputs, "
                f"not {type(data).__name__}"
            )
        if isinstance(data, Mapping | torch.Tensor | np.ndarray) or self._is_one_batch(data):
            return iter([data])
        return iter(data)

    def _is_one_batch(self, data: Any) -> bool:
        """Such as (images, labels), where `images.split(8)` is several."""
        if not isinstance(data, tuple | list) or not data or not all(map(torch.is_tensor, data)):
            return False
        are_alike = len({(it.ndim, it.dtype) for it in data}) == 1
        if self.required > 1 or not are_alike:
            return True
        is_ids_and_masks = not data[0].is_floating_point() and len(data) <= min(self.most, 3)
        return isinstance(data, tuple) and is_ids_and_masks

    def batch(self, item: Any) -> Batch:
        item = dict(item) if isinstance(item, Mapping) else item
        item = tree_map_only(np.ndarray, torch.tensor, item)
        if isinstance(item, dict):
            target = next((item.pop(key) for key in _TARGET_KEYS if key in item), None)
            taken = {
                key: value
                for key, value in item.items()
                if key in self.names or (self.takes_any_name and torch.is_tensor(value))
            }
            return Batch((), taken, target) if taken else Batch((item,), {}, target)
        if not isinstance(item, tuple | list) or isinstance(
            item, torch.nn.utils.rnn.PackedSequence
        ):
            return Batch((item,), {})
        looks_like_labels = getattr(item[-1], "ndim", 1) <= 1 < getattr(item[0], "ndim", 2)
        inputs, target = list(item), None
        if len(item) > self.required and (
            len(item) > self.most or self.needs_targets or looks_like_labels
        ):
            target = inputs.pop()
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            return self.batch(inputs[0])._replace(target=target)
        return Batch(tuple(inputs[: int(min(self.most, len(inputs)))]), {}, target)


def read_batches(model: torch.nn.Module, data: Any, needs_targets: bool) -> list[Batch]:
    reader, batches, samples, size = _Reader(model, needs_targets), [], 0, 0
    for batch in map(reader.batch, reader.items(data)):
        if needs_targets and batch.target is None:
            raise Error(
                "a metric of outputs and targets needs batches that end in their targets, or that "
                'have them as "labels"'
            )
        batches += [batch] if batch.size else []
        samples, size = samples + batch.size, size + sum(it.nbytes for it in batch.tensors())
        if samples >= MOST_SAMPLES or size >= MOST_BYTES:
            break
    if not batches:
        raise Error("calibration holds no samples")
    most = min(max(samples // 16, 1), _LARGEST_PIECE)
    pieces = [piece for batch in batches for piece in batch.pieces(most)]
    try:
        pieces[0].run(model)
    except Exception:
        # The first axis was no batch. If the fault is another, it comes again.
        pieces = batches
        try:
            pieces[0].run(model)
        except Exception as error:
            shapes = [list(it.shape) for it in pieces[0]._replace(target=None).tensors()]
            raise Error(
                f"the model fails on the first calibration batch, with tensors of {shapes}: "
                f"{error}. A batch is what `forward` takes: a tensor, a tuple or a dict"
            ) from error
    return list(first_samples(pieces, MOST_SAMPLES))


@dataclass
class Shares:
    """The final batches are the last, as neighbouring samples are often alike."""

    fitting: Sequence[Batch]
    choosing: Sequence[Batch]
    final: Sequence[Batch]

    @classmethod
    def of(cls, batches: Sequence[Batch], must_choose: bool, for_metric: bool) -> "Shares":
        most = MOST_SAMPLES if for_metric else _MOST_MEASURED
        final = first_samples(batches[::-1][: max(len(batches) // 4, 1)], most)
        rest = batches[: -len(final)] or batches
        choosing = first_samples(rest[2::3] or rest, most) if must_choose else []
        fitting = [it for it in rest if all(it is not other for other in choosing)] or rest
        step = -(-count_samples(fitting) // _MOST_FITTING)
        return cls(fitting[::step], choosing, final)

    @property
    def is_fair(self) -> bool:
        return self.final[0] is not self.fitting[0]
