"""Compares logprobs with a reference's. tests/support/logprobs.h does the same for C++, and gives the reasons."""

from typing import NamedTuple

import numpy as np


class LogprobError(NamedTuple):
    mean: float
    tail: float  # The 95th percentile.

    def is_within(self, limit: "LogprobError") -> bool:
        return self.mean <= limit.mean and self.tail <= limit.tail

    def __repr__(self) -> str:
        return f"{self.mean:.3f} ({self.tail:.3f})"


# By --kv-cache-dtype.
TARGET_LIMITS = {"bfloat16": LogprobError(0.10, 0.5), "fp8": LogprobError(0.15, 0.75)}
DRAFT_LIMITS = {"bfloat16": LogprobError(0.15, 0.75), "fp8": LogprobError(0.30, 1.5)}
# With FP8 activations, and either cache.
FP8_ACTIVATIONS_LIMITS = LogprobError(0.20, 1.0), LogprobError(0.30, 1.5)


def compare_logprobs(actual: list[float], expected: list[float]) -> LogprobError:
    assert len(actual) == len(expected)
    errors = np.sort(np.abs(np.subtract(actual, expected)))
    return LogprobError(float(errors.mean()), float(errors[len(errors) * 95 // 100]))
