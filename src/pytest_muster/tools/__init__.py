"""Commands and fixtures that are built on the runner. The runner imports none of them."""
