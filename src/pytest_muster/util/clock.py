"""The clock for deadlines. Suites freeze `time.monotonic`, under every name that it has."""

import functools
import time

monotonic = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)
