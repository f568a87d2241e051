"""torch's own `MultiProcessTestCase` starts its ranks itself. muster only gives it a lease."""

import pytest

from support.simulated_gpu import Machine

pytestmark = pytest.mark.slow

CASE = """
    import torch, torch.distributed as dist
    from torch.testing._internal.common_distributed import MultiProcessTestCase

    class TestSum(MultiProcessTestCase):
        world_size = 2

        def setUp(self):
            super().setUp()
            self._spawn_processes()

        def total(self):
            note(*map(os.getenv, ["CUDA_VISIBLE_DEVICES", "MUSTER_CPUS"]))
            store = dist.FileStore(self.file_name, 2)
            dist.init_process_group("gloo", store=store, rank=self.rank, world_size=2)
            dist.all_reduce(total := torch.tensor(self.rank + 1))
            return total.item()

        def test_right(self):
            self.assertEqual(self.total(), 3)

        def test_wrong_on_one_rank(self):
            self.assertEqual(self.total(), 3 + self.rank, "rank 1 expects more")
"""


def test_its_verdicts_hold_and_its_ranks_stay_in_the_lease(suite, tmp_path):
    machine = Machine(tmp_path, ["10GiB"] * 3)
    suite.env = machine.environ(suite.env) | {"GLOO_SOCKET_IFNAME": "lo"}
    suite.write(test_case=CASE, conftest="def pytest_muster_needs(): return dict(gpus=2, cpus=2)")
    result = suite.run()
    assert result.verdicts == {"test_right": "passed", "test_wrong_on_one_rank": "failure"}
    assert "rank 1 expects more" in result.text("test_wrong_on_one_rank")
    leases = [(len({*gpus.split(",")} & {*"012"}), cpus) for gpus, cpus in suite.notes()]
    assert leases == [(2, "2")] * 6  # The failure is checked with cold children.
