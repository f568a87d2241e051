"""Guesses the GPU memory of tests that have neither declared it nor been measured."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

_MARGIN = 1.25  # the estimate, as a multiple of the highest peak
_TESTS_TO_ASSUME_NO_GPU = 5  # tests in a row that used no GPU


@dataclass(slots=True)
class _Peaks:
    count: int = 0
    peak: int = 0


class GpuSizeEstimator:
    """The estimate starts at a whole GPU.

    It shrinks as tests of the same file are measured, or those of other files if there are none.
    """

    def __init__(self, largest_gpu: int) -> None:
        self.largest_gpu = largest_gpu
        self.context = 0  # what tests have been seen to leave on GPUs that they had not leased
        self._overall = _Peaks()
        self._by_file: defaultdict[str, _Peaks] = defaultdict(_Peaks)

    def observe(self, file: str, peak: int) -> None:
        for seen in self._overall, self._by_file[file]:
            seen.count += 1
            seen.peak = max(seen.peak, peak)

    def observe_context(self, size: int) -> bool:
        """Returns whether the estimate has grown. Much more than a context is one test's doing."""
        before, self.context = self.context, max(self.context, min(size, self.largest_gpu // 8))
        return self.context > before

    def estimate(self, file: str) -> int:
        seen = self._by_file.get(file, self._overall)
        if not self._overall.peak:
            seen = self._overall
        if not seen.peak:
            return self.largest_gpu >> seen.count if seen.count < _TESTS_TO_ASSUME_NO_GPU else 0
        # A low estimate costs a retry on an empty machine, so the estimate shrinks slowly.
        cautious = self.largest_gpu // (1 + seen.count // 3)
        return min(self.largest_gpu, max(int(seen.peak * _MARGIN), cautious))
