"""torch.distributed: a ready gloo or NCCL group, or only the means to make one."""

from __future__ import annotations

import _thread
import functools
import os
import pickle
import runpy
import select
import socket
import sys
from collections import Counter
from datetime import timedelta
from time import sleep  # A test may replace `time.sleep`.
from types import FrameType
from typing import Any

from pytest_muster.frameworks.backends.base import LOOPBACK, Backend, RankContext, SyncState

_IDLE_CHECKS = 10
_TIMEOUT_WHEN_DEBUGGED = timedelta(days=1)


def serve_store(listener: socket.SocketType) -> Any:
    """Serve torch's `env://` as torchrun's agent does, for as long as the result is kept.

    torch's own server would listen on every interface. This waits for the first client and then
    detaches the socket, because starting the store can spend seconds on the host's name.
    """
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    poll.poll()
    from torch.distributed import TCPStore

    address, port = listener.getsockname()[:2]
    return TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def torchrun(port: str, *arguments: str) -> None:
    """Run torchrun. It shares a server that its process has on that port, and so opens none."""
    from torch.distributed import TCPStore

    listener = socket.create_server((LOOPBACK, int(port)), backlog=socket.SOMAXCONN)
    _store = TCPStore(
        LOOPBACK, int(port), is_master=True, wait_for_workers=False, multi_tenant=True,
        master_listen_fd=listener.detach(),
    )  # fmt: skip
    sys.argv[1:] = arguments
    runpy.run_module("torch.distributed.run", run_name="__main__", alter_sys=True)


class _Torch(Backend):
    def __init__(self, place: RankContext) -> None:
        super().__init__(place)
        self._group: Any = None
        self._store: Any = None
        self._is_serving = False

    def _start_store_thread(self) -> None:
        self._listen()
        self.place.gather(None)

    def _listen(self) -> None:
        self._is_serving = True
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        if self._socket:
            self._socket.listen(self.place.size * 4)
            _thread.start_new_thread(self._serve_store, (self._socket,))

    def _serve_store(self, listener: socket.socket) -> None:
        self._store = serve_store(listener)

    def is_communicating(self, frame: FrameType) -> bool:
        return frame.f_code.co_filename.endswith("distributed_c10d.py") or _has_open_collective()


def _has_open_collective() -> bool:
    """Ask the flight recorder, which also knows of collectives issued from C++, as DDP's are."""
    native = getattr(getattr(sys.modules.get("torch"), "_C", None), "_distributed_c10d", None)
    for name in "_dump_fr_trace", "_dump_nccl_trace":
        if dump := getattr(native, name, None):
            statuses = pickle.loads(dump(False, False, False)).get("pg_status", {})
            for group, status in statuses.items():
                last = int(status["last_enqueued_collective"])
                behind = int(status["last_completed_collective"]) < last
                if behind and not _are_all_retired(group, pickle.loads(dump(True, False, False))):
                    return True
    return False


def _are_all_retired(group: object, trace: dict[str, Any]) -> bool:
    """Gloo's threads can note their collectives out of order, which leaves its counter behind."""
    entries = [entry for entry in trace.get("entries", ()) if str(entry["pg_id"]) == str(group)]
    return bool(entries) and all(entry["retired"] for entry in entries)


def _becomes_idle() -> bool:
    # Gloo wakes the caller first, and only then notes that the collective is complete.
    for _ in range(_IDLE_CHECKS):
        if not _has_open_collective():
            return True
        sleep(0.02)
    return False


class EnvOnly(_Torch):
    """Provides only `env://`, for code that makes its own group."""

    def join(self) -> None:
        if "torch.distributed" not in sys.modules:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Serve the store once a test imports torch, which would otherwise open its own."""
        if name in ("torch", "torch.distributed") and not self._is_serving:
            self._listen()

    def begin_test(self) -> None:
        if self._group is not None or "torch.distributed" not in sys.modules:
            return
        store_was_used = self._socket is not None and self._socket.fileno() == -1
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        if not self._is_serving:
            self._start_store_thread()
        elif self.place.gather(store_was_used)[0]:
            # A new group would find the keys of the destroyed one.
            self._store = None
            self._reserve_master_port()
            self._start_store_thread()

    def sync_state(self) -> SyncState:
        dist = sys.modules.get("torch.distributed")
        self._group = dist.group.WORLD if dist and dist.is_initialized() else None
        same_state = ("torch", (dist is not None) + (self._group is not None))
        counts = _collectives_issued() if self._group is not None else ()
        return SyncState(not counts or _becomes_idle(), (same_state, *counts))


def _collectives_issued() -> tuple[tuple[object, int], ...]:
    world = sys.modules["torch.distributed.distributed_c10d"]._world
    counts: list[tuple[object, int]] = [("groups made", world.group_count)]
    for group, name in world.pg_names.items():
        try:
            counts.append((name, group._get_sequence_number_for_group()))
        except RuntimeError:  # Some kinds of group keep no count.
            continue
    return tuple(counts)


class Gloo(_Torch):
    _name = "gloo"

    def __init__(self, place: RankContext) -> None:
        super().__init__(place)
        self._unreceived: Counter[object] = Counter()

    def join(self) -> None:
        import torch.distributed as dist

        self._start_store_thread()  # A test may destroy the group and make its own.
        rank, size, _, folder, _, site, _ = self.place
        if site.nodes == 1:
            store = dist.FileStore(str(folder / "rendezvous"), size)
        else:  # The prefix keeps a test's own group from finding our keys.
            store = dist.PrefixStore("muster", dist.TCPStore(site.master_address, self.port))
        # A collective's timeout cannot be changed once a rank waits in it.
        options: dict[str, Any] = {"timeout": _TIMEOUT_WHEN_DEBUGGED} if self.is_debugged else {}
        dist.init_process_group(self._name, store=store, rank=rank, world_size=size, **options)
        self._group = dist.group.WORLD
        self._count_messages(dist.ProcessGroup, "send", +1)
        self._count_messages(dist.ProcessGroup, "recv", -1)

    def _count_messages(self, group_type: Any, method: str, sign: int) -> None:
        # No counter in torch tells a message that was sent from one that was received.
        original = getattr(group_type, method)

        @functools.wraps(original)
        def counted(group: Any, tensors: Any, peer: int, tag: int = 0) -> Any:
            source, target = (group.rank(), peer)[::sign]
            self._unreceived[group.group_name, source, target, tag] += sign
            return original(group, tensors, peer, tag)

        setattr(group_type, method, counted)

    def sync_state(self) -> SyncState:
        dist = sys.modules["torch.distributed"]
        if dist.group.WORLD is not self._group:
            return SyncState(sound=False)
        return SyncState(self._is_idle(), _collectives_issued(), tuple(self._unreceived.items()))

    def _is_idle(self) -> bool:
        return _becomes_idle()


class Nccl(Gloo):
    _name = "nccl"
    spins = True

    def join(self) -> None:
        import torch
        import torch.distributed as dist

        device = torch.device("cuda", self.place.local_rank * self.place.gpus_per_rank)
        torch.cuda.set_device(device)
        # The group gets no `device_id`. With one, `new_group` waits for ranks that are not in it,
        # and all sends and receives queue on one communicator.
        super().join()
        # This makes the communicator, which no test should pay for, and gives `barrier` its device.
        dist.all_reduce(torch.zeros(1, device=device))
        torch.cuda.synchronize(device)

    def _is_idle(self) -> bool:
        # The health probe has just waited for the device. NCCL's recorder lags behind that.
        return True
