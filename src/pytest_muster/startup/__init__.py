"""Makes workers start quickly, by importing the suite's libraries once and then forking.

`imports` logs the libraries that the suite imports. `preloading` imports them in a template, the
process that workers are forked from, and `fork_safety` checks that it can still be forked. In each
worker, `hidden` hands a library over only when the suite imports it. If a real import at that
moment could give another result, the library is *stale*, and `libraries` leaves it out of the next
template.
"""
