import pytest

from pytest_muster.cluster.secrets import Secrets

SHELL = {
    "DB_PASSWORD": "postgres", "DB_USER": "postgres", "HUB_TOKENS": "a1b2c3d4e5", "MAX_TOKENS": "4096",
    "COPY": "see a1b2c3d4e5",
}  # fmt: skip


@pytest.mark.parametrize(
    ("allowed", "sent"),
    [((), ["DB_USER", "MAX_TOKENS"]), (["HUB_TOKENS"], ["DB_USER", "HUB_TOKENS", "MAX_TOKENS", "COPY"])],
)  # fmt: skip
def test_which_variables_go_to_a_node(allowed, sent):
    masked = Secrets(SHELL, allowed).mask(SHELL)
    assert [name for name in SHELL if masked[name] == SHELL[name]] == sent
