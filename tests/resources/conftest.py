import pytest

from support.simulated_gpu import Machine

# `hold` notes when a test holds what, so that overlaps can be judged afterwards.
HELPERS = """
    import contextlib

    @contextlib.contextmanager
    def busy(name, weight=1):
        note("span", name, weight, os.getenv("CUDA_VISIBLE_DEVICES"))
        try:
            yield
        finally:
            note("span", name, -weight, None)

    def meet(name, count, after=0):
        '''Once `after` tests of this run have gone by, the next `count` wait for each other.'''
        name += os.environ["PYTEST_XDIST_TESTRUNUID"]
        with open(ROOT / name, "ab", buffering=0) as arrivals:
            arrivals.write(b".")
            place = arrivals.tell()
        if place == after + count:
            touch(f"{name} met")
        if place > after:
            wait_for(f"{name} met")

    def hold(name, gib, seconds=0.2, devices=(0,), together=1):
        import simcuda
        with contextlib.ExitStack() as blocks:
            for device in devices:
                blocks.enter_context(simcuda.allocate(gib << 30, device))
            with busy(name, gib):
                together > 1 and meet(name, together)
                time.sleep(seconds)

    @pytest.fixture
    def keep(request):
        '''Allocates until teardown, where a worker always measures. A sample may miss a peak.'''
        import simcuda
        return lambda gib: request.addfinalizer(simcuda.allocate(gib << 30).free)
"""
# Makes the file `sampled<test's number>` when the controller has a sample of a large peak.
SAMPLE_SPY = """
    from pytest_muster.controller.running_test import RunningTest
    add_sample = RunningTest.add_sample

    def spy(execution, sample):
        add_sample(execution, sample)
        on_gpu = any(size is None or size > 1 << 30 for size in sample.gpu_memory.values())
        if on_gpu or sample.descendant_memory >= 120_000_000:
            touch(f"sampled{sample.test}")

    RunningTest.add_sample = spy
"""


@pytest.fixture(autouse=True)
def helpers(suite):
    suite.write(helpers=HELPERS)
    suite.env["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture
def samples_announced(suite):
    suite.write(conftest=SAMPLE_SPY)


@pytest.fixture
def gpus(suite, tmp_path):
    def make(*cards, **options):
        machine = Machine(tmp_path, cards, **options)
        suite.env = machine.environ(suite.env)
        return machine

    return make


@pytest.fixture
def most_at_once(suite):
    """The largest total weight, or with `count` number, of the named tests that overlapped."""

    def measure(*names, count=False):
        now = most = 0
        for name, weight, _ in suite.notes("span"):
            if not names or name in names:
                now += (1 if weight > 0 else -1) if count else weight
                most = max(most, now)
        return most

    return measure
