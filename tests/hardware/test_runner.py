"""The runner itself, on a real GPU with a CUDA build of torch."""

import json

import pytest

TORCH = "\n        import torch, torch.distributed as dist\n"


@pytest.fixture(autouse=True)
def real_gpus(suite, gpus, require):
    require("torch")
    suite.env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in gpus)


@pytest.mark.parametrize("ranks", [1, 2])
def test_nccl_gives_each_rank_its_own_gpu(suite, gpus, ranks):
    if len(gpus) < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    suite.write(
        test_it=TORCH
        + f"""
        @pytest.mark.ranks({ranks})
        @pytest.mark.needs(gpus=1)
        @pytest.mark.parametrize("again", range(2))
        def test_it(rank, world_size, again):
            total = torch.ones(1, device="cuda")
            dist.all_reduce(total)
            assert (dist.get_backend(), total.device.index, total.item()) == ("nccl", rank, world_size)
            note(os.getpid())
    """
    )
    assert suite.run("--muster-timeout=120").summary == "2 passed"
    assert len(set(suite.notes())) == ranks


@pytest.mark.usefixtures("_may_crash")
def test_a_device_side_assert_fails_its_own_test(suite, start):
    suite.write(
        test_it=TORCH
        + """
        def test_breaks(): torch.ones(2, device="cuda")[torch.tensor([9], device="cuda")]
        def test_next(): assert torch.ones(2, device="cuda").sum() == 2
    """
    )
    result = suite.run(start, "--muster-workers=1")
    assert result.verdicts == {"test_breaks": "failure", "test_next": "passed"}


def test_a_peak_is_measured(suite):
    suite.write(
        test_it=TORCH
        + """
        def test_it(): torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    """
    )
    assert suite.run_in_workers().code == 0
    (listed,) = json.loads(suite.muster("history", "largest", "--json").stdout)["largest"]
    assert 1 << 30 < listed["gpu_memory"][0] < 3 << 30
