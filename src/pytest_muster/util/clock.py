"""The clock for time limits. Unlike `time.monotonic`, a suite's tests cannot freeze it."""

import functools
import time

monotonic = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)
