"""A parallel pytest runner for ML suites. Every module in this package is private.

A server imports it before any run could rewrite its assertions, so: PYTEST_DONT_REWRITE
"""
