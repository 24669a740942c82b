"""Statistics from which to choose quantization ranges."""

import copy
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitlathe import _core
from bitlathe._arrays import Array
from bitlathe._pickling import VERSION, check_version
from bitlathe._quantize import PathLike
from bitlathe._tensor import tensor_of
from bitlathe._threads import context


class CalibrationData:
    """The range, moments and histogram of any number of values, in fixed memory.

    It pickles and merges. The range and histogram do not depend on how the values were split into
    batches, ordered or merged; the mean and deviation agree to rounding in double.

    Args:
        values: A first batch.
        skip_non_finite: Count NaN and infinity and go on, instead of raising.
    """

    def __init__(
        self, values: Array | None = None, num_bins: int = 2048, *, skip_non_finite: bool = False
    ) -> None:
        self._data = _core.Statistics(num_bins, skip_non_finite)
        # An update runs without the GIL.
        self._lock = threading.Lock()
        if values is not None:
            self.update(values)

    def update(self, values: Array) -> "CalibrationData":
        """Adds a batch of any shape, and returns self. One that is refused changes nothing."""
        with self._lock:
            self._data.update(tensor_of(values), context())
        return self

    def merge(self, other: "CalibrationData") -> "CalibrationData":
        """Adds what `other` has seen, which must have as many bins, and returns self."""
        theirs = copy.copy(other)._data
        with self._lock:
            self._data.merge(theirs)
        return self

    @property
    def num_samples(self) -> int:
        """Finite elements, not batches."""
        return self._data.num_samples

    @property
    def num_skipped(self) -> int:
        return self._data.num_skipped

    @property
    def min(self) -> float:
        return self._data.min

    @property
    def max(self) -> float:
        return self._data.max

    @property
    def mean(self) -> float:
        return self._data.mean

    @property
    def std_dev(self) -> float:
        """Of the population: divided by the count."""
        return self._data.std_dev

    def histogram(self) -> tuple[NDArray[np.uint64], NDArray[Any]]:
        """The counts and the bins' edges, as `numpy.histogram` gives them."""
        with self._lock:
            found = self._data.histogram()
        counts = np.array(found.counts, np.uint64)
        return counts, found.start + found.bin_width * np.arange(counts.size + 1)

    def percentile(self, p: float) -> float:
        """`p` is in percent. The answer is within (max - min) / num_bins of the exact one."""
        with self._lock:
            return self._data.percentile(p)

    def range(self, method: str = "minmax", scheme: str = "int8") -> tuple[float, float]:
        """The part of [min, max] to keep.

        Args:
            method: "minmax", "percentile[:P]", "stddev[:K]", "entropy" or "mse".
            scheme: The codes, on which the last two depend.
        """
        with self._lock:
            return self._data.range(method, _core.Scheme(scheme))

    def params(self, method: str = "minmax", scheme: str = "int8") -> tuple[float, int]:
        """The scale and zero point for that range."""
        params = self._params(method, _core.Scheme(scheme))
        return float(params.scales[0]), int(params.zero_points.sum())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CalibrationData) and self._data.equals(other._data)

    def __repr__(self) -> str:
        with self._lock:
            return self._data.describe()

    def __getstate__(self) -> tuple[int, bytes]:
        with self._lock:
            return VERSION, self._data.serialize()

    def __setstate__(self, state: tuple[int, bytes] | bytes) -> None:
        version, stored = (1, state) if isinstance(state, bytes) else state[:2]
        check_version(version, "a pickled CalibrationData")
        self._data = _core.Statistics.deserialize(stored)
        self._lock = threading.Lock()

    def _params(self, method: str, scheme: _core.Scheme) -> _core.Params:
        with self._lock:
            return self._data.params(method, scheme)


def save_statistics(path: PathLike, statistics: Mapping[str, CalibrationData]) -> None:
    """Writes the file that `bitlathe calibrate` writes and reads."""
    _core.save_statistics(Path(path), {name: it._data for name, it in statistics.items()})


def load_statistics(path: PathLike) -> dict[str, CalibrationData]:
    """Reads what `save_statistics` or `bitlathe calibrate` wrote."""
    statistics = {}
    for name, data in _core.load_statistics(Path(path)).items():
        statistics[name] = CalibrationData(num_bins=1)
        statistics[name]._data = data
    return statistics
