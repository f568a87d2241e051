"""The run's Ray driver: puts an actor on each node that has room, and carries its traffic."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import logging
import math
import os
import socket
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pytest_muster.cluster import actor
from pytest_muster.cluster.ray_protocol import (
    NodeOffer,
    NodeRejected,
    NodeRequest,
    ScanDone,
    Sender,
    Unreachable,
)
from pytest_muster.frameworks import ray_head
from pytest_muster.processes.service import call_owner

_SCAN_EVERY = 1.0
_TO_RESERVE = 5.0
_TO_START = 300.0  # Ray first fetches the working tree.
_TO_CLEAN_UP = 15.0
_MOST_AT_ONCE = 1 << 22
_TO_ANSWER = 5.0


def main(folder: str) -> None:
    owner = call_owner(folder)
    request: NodeRequest = owner.recv()
    owner.send(None)  # The controller can then collect while this connects.
    os.chdir(folder)  # Ray puts a driver's folder on its workers' import path.
    try:
        connect(request, folder)
    except UnreachableError as error:
        owner.send(Unreachable(str(error)))
    except Exception as error:
        owner.send(Unreachable(f"{type(error).__name__}: {error}"))
    else:
        import ray

        asyncio.run(Relay(ray, owner, request).serve())
        ray.shutdown()
    owner.close()


class Relay:
    def __init__(self, ray: Any, owner: Connection, request: NodeRequest) -> None:
        self._ray = ray
        self._owner = owner
        self._sender = Sender(owner)
        self._request = request
        self._versions = actor.versions()
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by node id
        self._rejected: set[str] = set()
        self._misses: Counter[str] = Counter()  # reservations in a row that Ray did not grant
        self._names: dict[str, str] = {}
        self._starting: set[str] = set()
        self._serving: set[str] = set()
        ray.cloudpickle.register_pickle_by_value(actor)
        self._actor = ray.remote(actor.Actor)

    async def serve(self) -> None:
        """Serve until the controller says that the run is over."""
        watching = asyncio.create_task(self._watch_nodes())
        while not (self._owner.poll() or watching.done()):
            await asyncio.sleep(0.02)
        watching.cancel()
        for node_id in self._tasks.keys() - self._serving:
            self._tasks[node_id].cancel()
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=_TO_CLEAN_UP)
        with contextlib.suppress(asyncio.CancelledError):
            await watching

    async def _watch_nodes(self) -> None:
        await self._scan()
        await asyncio.gather(self._report_scan(set(self._starting)), self._keep_scanning())

    async def _report_scan(self, first: set[str]) -> None:
        while first := first & self._starting:
            await asyncio.sleep(0.01)
        whole = await asyncio.to_thread(self._ray.cluster_resources)
        self._sender.send(ScanDone(int(whole.get("GPU", 0))))

    async def _keep_scanning(self) -> None:
        while True:
            await asyncio.sleep(_SCAN_EVERY)
            await self._scan()

    async def _scan(self) -> None:
        from ray._private.state import available_resources_per_node

        nodes = [node for node in await asyncio.to_thread(self._ray.nodes) if node["Alive"]]
        available = await asyncio.to_thread(available_resources_per_node)
        for dead in self._tasks.keys() - {node["NodeID"] for node in nodes}:
            self._tasks.pop(dead).cancel()  # Ray would keep an actor waiting for it.
        for node in nodes:
            node_id, task = node["NodeID"], self._tasks.get(node["NodeID"])
            if node_id in self._rejected or (task and not task.done()):
                continue
            if task:
                task.result()
            if share := self._share(node, available.get(node_id, {})):
                self._starting.add(node_id)
                self._tasks[node_id] = asyncio.create_task(
                    self._serve_node(node, self._name(node, nodes), share)
                )

    def _share(self, node: dict[str, Any], free: dict[str, float]) -> dict[str, int]:
        """Returns what other jobs leave free. RAM goes with the CPUs."""
        request, whole = self._request, node["Resources"]
        if not (cpus := min(int(free.get("CPU", 0)), request.most_slots or 1 << 30)):
            return {}
        memory = request.most_memory or whole.get("memory", 0) * cpus / whole["CPU"]
        # Ray adds up fractions of several GPUs, which cannot be reserved as whole ones.
        gpus = math.floor(free.get("GPU", 0)) - self._misses[node["NodeID"]] // 2
        share = {"CPU": cpus, "GPU": gpus, "memory": int(min(memory, free.get("memory", 0)))}
        return {name: amount for name, amount in share.items() if amount > 0}

    def _name(self, node: dict[str, Any], nodes: list[dict[str, Any]]) -> str:
        if node["NodeID"] not in self._names:
            name = _own_name(node)
            if name in self._names.values() or sum(_own_name(each) == name for each in nodes) > 1:
                name = f"{name}-{node['NodeID'][:6]}"
            self._names[node["NodeID"]] = name
        return self._names[node["NodeID"]]

    async def _serve_node(self, node: dict[str, Any], name: str, share: dict[str, int]) -> None:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        ray, node_id = self._ray, node["NodeID"]
        group = ray.util.placement_group(
            [share], bundle_label_selector=[{"ray.io/node-id": node_id}]
        )
        try:
            if not await asyncio.to_thread(group.wait, _TO_RESERVE):  # Another job was quicker.
                self._misses[node_id] += 1
                return
            del self._misses[node_id]
            handle = self._actor.options(
                num_cpus=share["CPU"], num_gpus=share.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group),
            ).remote()  # fmt: skip
            await self._start_node(node, name, share, handle)
        except ray.exceptions.RuntimeEnvSetupError as error:
            self._reject(node_id, name, f"cannot fetch the working tree: {error}")
        except ray.exceptions.RayTaskError as error:
            self._reject(node_id, name, f"cannot start: {error}")
        except ray.exceptions.RayError:
            pass  # The actor or its node has died. If the node lives, it gets another actor.
        except asyncio.TimeoutError:
            self._reject(node_id, name, f"did not start an actor in {_TO_START:g} s")
        finally:
            self._starting.discard(node_id)
            self._serving.discard(node_id)
            ray.util.remove_placement_group(group)  # This ends the actor.

    async def _start_node(
        self, node: dict[str, Any], name: str, share: dict[str, int], handle: Any
    ) -> None:
        node_id = node["NodeID"]
        versions, folder = await asyncio.wait_for(handle.describe.remote(), _TO_START)
        if differences := [
            f"{part} {versions[part]}, but this machine has {ours}"
            for part, ours in self._versions.items()
            if versions[part] != ours
        ]:
            self._reject(node_id, name, f"has {'; '.join(differences)}")
            return
        await handle.start.remote()
        if not (greeting := await handle.read.remote()):
            self._reject(node_id, name, f"cannot start:\n{await handle.last_output.remote()}")
            return
        ours, theirs = socket.socketpair()
        shipped = self._request.shipped and folder
        address, memory = node["NodeManagerAddress"], share.get("memory", 0)
        self._sender.send(NodeOffer(name, address, share["CPU"], memory, shipped), theirs)
        self._starting.discard(node_id)
        self._serving.add(node_id)
        await self._forward(node_id, handle, ours, greeting)

    async def _forward(self, node_id: str, handle: Any, end: socket.socket, data: bytes) -> None:
        # Reading ahead has no limit, or the controller and a node could wait for each other.
        reader, writer = await asyncio.open_unix_connection(sock=end, limit=1 << 40)

        async def to_controller() -> None:
            # A node that has missed a command counts as lost, though its events may still come.
            with contextlib.closing(writer), contextlib.suppress(self._ray.exceptions.RayError):
                with contextlib.suppress(ConnectionError):
                    while commands := await reader.read(_MOST_AT_ONCE):
                        await handle.write.remote(commands)
                self._rejected.add(node_id)
                await handle.write.remote(b"")

        sending = asyncio.create_task(to_controller())
        try:
            while data and (node_id in self._rejected or not sending.done()):
                if not writer.is_closing():
                    writer.write(data)
                with contextlib.suppress(ConnectionError):
                    await writer.drain()
                data = await handle.read.remote()
        finally:
            sending.cancel()
            writer.close()

    def _reject(self, node_id: str, name: str, reason: str) -> None:
        self._rejected.add(node_id)
        self._sender.send(NodeRejected(name, reason))


def _own_name(node: dict[str, Any]) -> str:
    """Returns what `ray start --node-name` gave, or else the host's name."""
    try:
        ipaddress.ip_address(node["NodeName"])
    except ValueError:
        return str(node["NodeName"] or node["NodeManagerHostname"])
    return str(node["NodeManagerHostname"])


class UnreachableError(Exception):
    pass


def connect(request: NodeRequest, folder: str) -> None:
    options: dict[str, Any] = {
        "runtime_env": _runtime_env(request, folder),
        "logging_level": logging.ERROR,
    }
    if request.address == "local":
        ray_head.start(folder, request.local_slots, **options)
        return
    address = _running_cluster() if request.address == "auto" else request.address
    host, _, port = address.rpartition(":")
    try:  # Ray would go on trying for minutes.
        socket.create_connection((host.strip("[]"), int(port)), _TO_ANSWER).close()
    except OSError as error:
        raise UnreachableError(f"no Ray cluster answers at {address}: {error}") from None
    import ray

    ray.init(address=address, log_to_driver=False, **options)


def _running_cluster() -> str:
    from ray._private import services

    try:
        return str(services.get_ray_address_from_environment("auto", None))
    except ConnectionError:
        raise UnreachableError(
            "no Ray cluster is running on this machine, and RAY_ADDRESS names none"
        ) from None


def _runtime_env(request: NodeRequest, folder: str) -> dict[str, object]:
    if request.shipped is None:
        return {}
    os.environ["RAY_OVERRIDE_JOB_RUNTIME_ENV"] = "1"  # `ray job submit` has a working_dir too.
    tree, own = Path(request.shipped).resolve(), Path(folder).resolve()
    excludes = [".muster", *(f"/{path.parent.name}" for path in tree.glob("*/pyvenv.cfg"))]
    if own.is_relative_to(tree):  # TMPDIR is in the tree, and Ray would pack its own files.
        excludes.append(f"{own.name}/")
    return {"working_dir": request.shipped, "excludes": excludes}
