"""`bitlathe.quantize` for a PyTorch model: round, fit, spare, fuse and measure."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from bitlathe import _core
from bitlathe._errors import Error
from bitlathe._tensor import Activations, activations_named
from bitlathe.nn import _fusion as fusion
from bitlathe.nn._batches import Batch, Shares, count_samples, read_batches
from bitlathe.nn._convolutions import QuantizedConv2d
from bitlathe.nn._fitting import fit
from bitlathe.nn._kinds import is_narrow
from bitlathe.nn._search import Judge, Metric, find_culprits, in_float, outputs_of, takes_outputs
from bitlathe.nn._units import Unit, copy_with, find_units

# Fusing changes last digits, and rounding the next layer's inputs turns some into whole steps.
_NOISE = 0.1
# Fewer give a figure that may be far off.
_ENOUGH_FINAL = 8


def quantize_module(
    model: nn.Module,
    scheme: str,
    exclude: str | Iterable[str | type] = (),
    activations: Activations = "auto",
    only_faster: bool = True,
    calibration: Any = None,
    max_error: float | None = None,
    metric: Metric | None = None,
) -> nn.Module:
    _core.Scheme(scheme)
    activations_named(activations)
    if max_error is not None and not max_error >= 0:
        raise Error(f"max_error is a share such as 0.02, or a fall in the metric, not {max_error}")
    if calibration is None and (takes_outputs(metric) or (max_error is not None and not metric)):
        raise Error("there are no samples to measure on; give calibration=batches too")
    units, skipped = find_units(model, scheme, exclude, activations, only_faster)
    job = _Job(model, units, skipped)
    if calibration is not None or metric is not None:
        with torch.no_grad(), torch.random.fork_rng([]):
            job.calibrate(scheme, calibration, max_error, metric)
    for warning in job.warnings:
        warnings.warn(warning, stacklevel=3)
    job.result.quantization_report = job.report()
    if "transformers.modeling_utils" in sys.modules:
        from bitlathe.nn._pretrained import prepare_for_saving

        prepare_for_saving(job.result, job.chains)
    return job.result


class _Job:
    def __init__(self, model: nn.Module, units: list[Unit], skipped: dict[str, str]) -> None:
        self.model, self.units, self.skipped = model, units, skipped
        self.result = copy_with(model, units)
        self.chains: list[fusion.Chain] = []
        self.figures: dict[str, Any] = {}
        self.warnings: list[str] = []

    def report(self) -> dict[str, Any]:
        layers = {name: it for unit in self.units for name, it in unit.layers.items()}
        floats = {
            id(it): it
            for unit in self.units
            for it in nn.ModuleList(unit.floats.values()).parameters()
        }
        return {
            "quantized": {name: it.scheme for name, it in layers.items()},
            "skipped": self.skipped,
            "float_bytes": sum(it.nbytes for it in floats.values()),
            "bytes": sum(it.nbytes for it in layers.values()),
            "fused": {chain[0]: chain[1:] for chain in self.chains if chain[1:]},
            **self.figures,
            "warnings": self.warnings,
        }

    def calibrate(
        self, scheme: str, data: Any, max_error: float | None, metric: Metric | None
    ) -> None:
        shares = Shares([], [], [])
        with in_float(self.units):
            if data is not None:
                batches = read_batches(self.result, data, takes_outputs(metric))
                shares = Shares.of(batches, max_error is not None, takes_outputs(metric))
            final = Judge(self.result, shares.final, metric)
            chooser = Judge(self.result, shares.choosing, metric) if max_error is not None else None
        fit(self.result, self.units, shares.fitting, scheme)
        if chooser and max_error is not None and not chooser.meets(self.result, max_error):
            is_met = is_narrow(scheme) and self._widen(shares.fitting, chooser, max_error)
            if not is_met:
                self._keep_in_float(chooser, max_error)
        if data is not None:
            self._fuse(shares.fitting[0])
            self._measure_error(final, shares)
        if metric is not None:
            self.figures |= {"float_metric": final.float_score, "metric": final.score(self.result)}
        if max_error is not None:
            self._give_verdict(max_error)

    def _widen(self, fitting: Sequence[Batch], judge: Judge, max_error: float) -> bool:
        """Gives the fewest layers 8 bits that meet the target, or else all of them."""

        def weights_of(unit: Unit) -> list[Any]:
            return [(it._packed.core, it._packed.scheme, it._fitted) for it, _ in unit.parts()]

        def give(units: Iterable[Unit], weights: dict[int, list[Any]]) -> None:
            for unit in units:
                for (layer, _), it in zip(unit.parts(), weights[id(unit)], strict=True):
                    layer._packed.core, layer._packed.scheme, layer._fitted = it
                    layer._refresh()

        @contextmanager
        def widened(units: list[Unit]) -> Iterator[None]:
            give(units, wide)
            yield
            give(units, narrow)

        narrow = {id(unit): weights_of(unit) for unit in self.units}
        for unit in self.units:
            unit.round_plainly("int8")
        fit(self.result, self.units, fitting, "int8")
        if not judge.meets(self.result, max_error):
            return False
        wide = {id(unit): weights_of(unit) for unit in self.units}
        give(self.units, narrow)
        culprits = find_culprits(self.result, self.units, judge, max_error, widened)
        give([unit for unit, _ in culprits], wide)
        return True

    def _keep_in_float(self, judge: Judge, max_error: float) -> None:
        for unit, error in find_culprits(self.result, self.units, judge, max_error):
            self.units = [it for it in self.units if it is not unit]
            reason = f"kept in float for max_error: quantizing it alone costs {error:.2%}"
            self.skipped |= dict.fromkeys(unit.floats, reason)
        self.result = copy_with(self.model, self.units)

    def _fuse(self, batch: Batch) -> None:
        """Also puts channels last, unless the model then fails, or its caller would notice."""
        wanted = outputs_of(self.result, batch)
        chains = fusion.find_chains(self.result, lambda: batch.run(self.result))
        layers = [layer for unit in self.units for layer, _ in unit.parts()]
        convolutions = [it for it in layers if isinstance(it, QuantizedConv2d)]
        for reordered in (convolutions, []) if convolutions else ([],):
            fused = copy_with(self.model, self.units)
            for chain in chains:
                fusion.fuse(fused, chain)
            for layer in reordered:
                layer._puts_channels_last = True
            if _gives_the_same(fused, batch, wanted):
                self.result, self.chains = fused, chains
                return
            for layer in layers:
                fusion.unfuse(layer)

    def _measure_error(self, judge: Judge, shares: Shares) -> None:
        counts = {name: count_samples(batches) for name, batches in vars(shares).items()}
        self.figures["samples"] = counts
        if not judge.wanted[0]:
            self.warnings.append("no error was measured, as the model gives no tensor")
            return
        self.figures["error"] = judge.error(self.result)
        if not shares.is_fair:
            self.warnings.append(
                "one batch served both to calibrate and to measure, so the error looks lower than "
                "it is; give 32 samples or more"
            )
        elif counts["final"] < _ENOUGH_FINAL:
            self.warnings.append(
                f"the error comes from few samples ({counts['final']}), so give more to trust it"
            )

    def _give_verdict(self, max_error: float) -> None:
        figures = self.figures
        has_metric = "metric" in figures
        loss = figures["float_metric"] - figures["metric"] if has_metric else figures.get("error")
        figures["met"] = bool(self.units) and loss is not None and loss <= max_error + 1e-9
        if not self.units:
            self.warnings.append(
                f"max_error={max_error:g} cannot be met with any layer quantized, so this is the "
                "float model; allow more"
            )
        elif loss is not None and not figures["met"]:
            self.warnings.append(
                f"max_error={max_error:g} is not met: on samples that chose nothing, "
                f"{'the metric falls by' if has_metric else 'the error is'} {loss:.3g}; give more "
                "samples, or ask for less than you need"
            )


def _gives_the_same(model: nn.Module, batch: Batch, wanted: list[torch.Tensor]) -> bool:
    try:
        found = outputs_of(model, batch)
    except RuntimeError:
        return False
    return len(found) == len(wanted) and all(
        new.shape == old.shape
        and new.is_contiguous() == old.is_contiguous()
        and (new.double() - old.double()).nan_to_num(0, 0, 0).norm()
        <= _NOISE * old.double().nan_to_num(0, 0, 0).norm()
        for new, old in zip(found, wanted, strict=True)
    )
