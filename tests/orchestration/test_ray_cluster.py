import importlib.util
import os

import pytest

from support.network import confine, skip_unless_confined
from support.suite import wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed"),
]

STRICT = "--muster-leaks=fail", "--muster-hygiene"


@pytest.fixture(autouse=True)
def confined(suite):
    skip_unless_confined()
    confine(suite)
    suite.env["HOME"] = str(suite.root)


def test_the_cluster_works_and_ends_with_its_test(suite):
    suite.write(
        test_ray="""
        import psutil, ray

        def double(number):
            return 2 * number

        def test_uses(ray_cluster):
            assert ray_cluster.address == f"127.0.0.1:{ray_cluster.port}"
            assert ray.cluster_resources()["CPU"] == 2
            assert ray.get(ray.remote(lambda: double(21)).remote()) == 42
            note("lease", os.environ.get("MUSTER_CPUS"))
            assert False, "a failure must not keep the cluster"

        @pytest.fixture(autouse=True)
        def nothing_is_left():
            handler = signal.getsignal(signal.SIGTERM)
            yield
            assert psutil.Process().children() == []
            assert not ray.is_initialized() and "RAY_ADDRESS" not in os.environ
            assert signal.getsignal(signal.SIGTERM) == handler
        """
    )
    result = suite.run("--muster-start=fork")
    assert result.summary == "1 failed"
    assert "AssertionError: a failure must not keep the cluster" in result.text("test_uses")
    assert suite.notes("lease") == [("2",)]


def test_it_stays_on_loopback(suite):
    # Every Python process records the addresses that it tries, and is refused all but loopback.
    suite.install(
        sitecustomize=f"""
        import json, sys

        def watch(event, args):
            if event == "socket.getaddrinfo":
                host = args[0]
            elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
                host = args[1][0]
            else:
                return
            if host not in (None, "localhost", "127.0.0.1", "::1"):
                with open({str(suite.root / "notes")!r}, "a") as notes:
                    print(json.dumps(["contacts", str(host), sys.argv[0]]), file=notes)
                raise OSError("not loopback")

        sys.addaudithook(watch)
        """
    )
    suite.ini("pythonpath = .")
    suite.env["RAY_USAGE_STATS_ENABLED"] = "1"
    suite.write(
        **{
            "some-folder/test_ray": """
        import pathlib, psutil, ray

        def home():
            return os.environ["HOME"]

        @pytest.mark.needs(cpus=1)
        def test_uses(ray_cluster):
            assert ray.cluster_resources()["CPU"] == 1
            assert ray.get(ray.remote(lambda: home()).remote()) == str(ROOT)
            # This line follows the point where Ray would have asked the metadata servers.
            session = pathlib.Path(ray._private.worker._global_node.get_session_dir_path())
            note("folder", str(session.parent))
            log = session / "logs/dashboard.log"
            while not (log.exists() and "reporting is disabled" in log.read_text()):
                time.sleep(0.05)
            for end in psutil.net_connections():
                for address in filter(None, (end.laddr, end.raddr)):
                    note("uses", address.ip.removeprefix("::ffff:"), end.status)
        """
        }
    )
    assert suite.pytest("--import-mode=importlib", *STRICT).summary == "1 passed"
    assert suite.notes("contacts") == []
    assert [each for each in suite.notes("uses") if each[0] != "127.0.0.1"] == []
    assert ("127.0.0.1", "LISTEN") in suite.notes("uses")
    assert not (suite.root / ".ray").exists()
    assert not (suite.root / suite.notes("folder")[0][0]).exists()


def test_it_never_attaches_to_another_cluster(suite):
    suite.write(
        test_ray="""
        import ray

        @pytest.fixture(scope="module")
        def other(request):
            from pytest_muster.tools.orchestration.ray_fixture import cluster_for
            with cluster_for(request) as cluster:
                yield cluster, ray.nodes()[0]["NodeID"]

        def test_connected(other, ray_cluster): pass

        def test_still_connected(other):
            assert ray.nodes()[0]["NodeID"] == other[1]
            ray.shutdown()
            assert os.environ["RAY_ADDRESS"] == other[0].address

        def test_address_is_set(other, ray_cluster):
            assert ray_cluster.port != other[0].port
            (node,) = ray.nodes()
            assert node["NodeID"] != other[1]
            ray.shutdown()
            ray.init()
            assert ray.nodes()[0]["NodeID"] == node["NodeID"]

        def test_other_is_untouched(other):
            ray.init()
            assert [(node["NodeID"], node["Alive"]) for node in ray.nodes()] == [(other[1], True)]
        """
    )
    result = suite.pytest()
    assert result.summary == "3 passed, 1 error"
    assert "call ray.shutdown()" in result.text("test_connected")


def test_a_wider_cluster_is_shared_and_does_not_outlive_a_killed_run(suite):
    suite.ini("muster_ray_scope = session\nmuster_ray_cpus = 1")
    suite.write(
        test_ray="""
        import ray

        def test_by_name(request):
            request.getfixturevalue("ray_cluster")

            class Actor:
                async def answer(self):
                    return 42

            assert ray.get(ray.remote(Actor).remote().answer.remote()) == 42
            assert "RAY_ADDRESS" in os.environ

        def test_first(ray_cluster):
            assert "RAY_ADDRESS" in os.environ
            note("cluster", ray.nodes()[0]["NodeID"], ray.cluster_resources()["CPU"])

        def test_hangs(ray_cluster):
            test_first(ray_cluster)
            ray.get(ray.remote(lambda: (touch("hangs"), stuck_in_c())).remote())
        """
    )
    process = suite.start("-x", *STRICT)
    hangs = suite.root / "hangs"
    wait_until(lambda: hangs.exists() or process.poll() is not None, 180)  # Ray is slow to start
    process.kill()
    suite.finish(process)
    assert hangs.exists()
    assert suite.kill_survivors() == []
    first, second = suite.notes("cluster")
    assert first == second
    assert first[1] == 1


def test_a_cluster_that_cannot_start_says_why(suite):
    suite.install(
        sitecustomize="""
        import os, sys
        if "RAY_AUTH_TOKEN" in os.environ and len(sys.argv) == 2:
            sys.modules["ray"] = None
        """
    )
    suite.write(test_ray="def test_uses(ray_cluster): pass")
    text = suite.pytest().text("test_uses")
    assert "Ray did not start: it exited with status 1" in text
    assert "ModuleNotFoundError" in text


def test_the_cluster_of_a_killed_worker_leaves_no_folder(suite):
    suite.write(
        test_ray="""
        import psutil, signal

        def test_dies(ray_cluster):
            note("folder", psutil.Process().children()[0].cmdline()[-1])
            os.kill(os.getpid(), signal.SIGKILL)
        """
    )
    assert suite.run().summary == "1 failed"
    [(folder,)] = suite.notes("folder")
    assert "muster-" in folder
    assert not os.path.exists(folder)
