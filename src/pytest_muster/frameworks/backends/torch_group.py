"""torch.distributed: a ready gloo or NCCL group, or only the means to make one."""

from __future__ import annotations

import _thread
import functools
import os
import pickle
import select
import socket
import sys
from collections import Counter
from time import sleep  # the real one, whatever a test puts in its place
from types import FrameType
from typing import Any

from pytest_muster.frameworks.backends.base import Backend, RankContext, SyncState

_LOOKS_FOR_IDLENESS = 10


class _Torch(Backend):
    def __init__(self, place: RankContext) -> None:
        super().__init__(place)
        self._store: Any = None
        self._store_was_used = False

    def _offer_store(self) -> None:
        """Serve `env://` as torchrun's agent does. torch's own would listen on every interface."""
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        if listener := self._socket:
            self._socket = None
            listener.listen(self.place.size * 4)
            _thread.start_new_thread(self._serve_store, (listener,))
        self.place.gather(None)

    def _serve_store(self, listener: socket.socket) -> None:
        # Only once it is wanted: starting it asks for our host's name, which can take seconds.
        poll = select.poll()
        poll.register(listener, select.POLLIN)
        poll.poll()
        self._store_was_used = True
        self._store = sys.modules["torch.distributed"].TCPStore(
            self.place.site.address, self.port, is_master=True, wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )  # fmt: skip

    def is_communicating(self, frame: FrameType) -> bool:
        return frame.f_code.co_filename.endswith("distributed_c10d.py") or _has_open_collective()


def _has_open_collective() -> bool:
    """Asks the flight recorder, which also knows of collectives issued from C++, as DDP's are."""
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
    for _ in range(_LOOKS_FOR_IDLENESS):
        if not _has_open_collective():
            return True
        sleep(0.02)
    return False


class Variables(_Torch):
    """For code that makes its own group."""

    def __init__(self, place: RankContext) -> None:
        super().__init__(place)
        self._group: Any = None

    def begin_test(self) -> None:
        if self._group is not None or "torch.distributed" not in sys.modules:
            return
        if os.environ["TORCHELASTIC_USE_AGENT_STORE"] != "True":
            self._offer_store()
        elif self.place.gather(self._store_was_used)[0]:
            # A new group would find the keys of the destroyed one.
            self._store, self._store_was_used = None, False
            self._reserve_port()
            self._offer_store()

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
        except RuntimeError:  # a group of a kind that does not count
            continue
    return tuple(counts)


class Gloo(_Torch):
    def __init__(self, place: RankContext) -> None:
        super().__init__(place)
        self._group: Any = None
        self._unreceived: Counter[object] = Counter()

    def _options(self) -> dict[str, object]:
        return {"backend": "gloo"}

    def join(self) -> None:
        import torch.distributed as dist

        self._offer_store()  # for a test that destroys the group and makes its own
        rank, size, _, folder, _, site = self.place
        if site.nodes == 1:
            store = dist.FileStore(str(folder / "rendezvous"), size)
        else:  # under a prefix, so that a test's own group finds none of our keys
            store = dist.PrefixStore("muster", dist.TCPStore(site.master_address, self.port))
        dist.init_process_group(store=store, rank=rank, world_size=size, **self._options())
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
    spins = True

    def _options(self) -> dict[str, object]:
        import torch

        device = torch.device("cuda", self.place.local_rank * self.place.gpus_per_rank)
        torch.cuda.set_device(device)
        return {"backend": "nccl", "device_id": device}

    def _is_idle(self) -> bool:
        # The health probe has just waited for the device. NCCL's recorder lags behind that.
        return True
