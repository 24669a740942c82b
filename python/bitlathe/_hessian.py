"""What error feedback needs to know of a matrix's inputs."""

import copy
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitlathe import _core
from bitlathe._arrays import Array, borrow
from bitlathe._pickling import VERSION, check_version
from bitlathe._tensor import tensor_of
from bitlathe._threads import context


class Hessian:
    """The sum of x xᵀ over the inputs x that a matrix [outputs, columns] multiplies.

    `quantize(matrix, scheme, hessian=...)` uses it to keep the matrix's products close, as GPTQ
    does. It takes 4 * columns² bytes, and it pickles and merges.
    """

    def __init__(self, columns: int) -> None:
        self._sums = _core.Hessian(columns)
        # An update runs without the GIL.
        self._lock = threading.Lock()

    @classmethod
    def from_matrix(cls, matrix: Array, num_samples: int) -> "Hessian":
        """From sums made elsewhere, such as `x.T @ x`, and how many inputs they add up."""
        hessian = cls(1)
        hessian._sums = _core.Hessian.from_matrix(borrow(matrix), num_samples, 0)
        return hessian

    def update(self, inputs: Array) -> "Hessian":
        """Adds a batch of shape [..., columns], and returns self.

        An input with NaN or infinity is skipped and counted. One more than 4 times as long as the
        batch's median is shortened to that, so that a few huge inputs do not drown the rest.
        """
        with self._lock:
            self._sums.update(tensor_of(inputs), context())
        return self

    def merge(self, other: "Hessian") -> "Hessian":
        """Adds what `other` has seen, and returns self."""
        theirs = copy.copy(other)._sums
        with self._lock:
            self._sums.merge(theirs)
        return self

    @property
    def columns(self) -> int:
        return self._sums.columns

    @property
    def num_samples(self) -> int:
        """Inputs, not batches."""
        return self._sums.num_samples

    @property
    def num_skipped(self) -> int:
        return self._sums.num_skipped

    def matrix(self) -> NDArray[np.float32]:
        """A copy of the sums, [columns, columns]."""
        with self._lock:
            return self._sums.matrix()

    def __repr__(self) -> str:
        return f"Hessian(columns={self.columns}, num_samples={self.num_samples})"

    def __getstate__(self) -> tuple[Any, ...]:
        with self._lock:
            return VERSION, self._sums.matrix(), self.num_samples, self.num_skipped

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_version(state[0], "a pickled Hessian")
        self._sums = _core.Hessian.from_matrix(borrow(state[1]), state[2], state[3])
        self._lock = threading.Lock()

    def _quantize(self, matrix: _core.Tensor, scheme: _core.Scheme) -> _core.Tensor:
        with self._lock:
            return self._sums.quantize(matrix, scheme, context())
