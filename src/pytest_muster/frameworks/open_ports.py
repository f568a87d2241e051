"""Refuses programs that listen on every interface, where others could reach them."""

from __future__ import annotations

import ipaddress
import socket
from collections.abc import Mapping

OPEN_PORTS = "MUSTER_OPEN_PORTS"  # `options.export_open_ports` sets it.


class OpenPortError(ValueError):
    pass


def check(program: str, environment: Mapping[str, str], remedy: str = "") -> None:
    if environment.get(OPEN_PORTS) != "1" and not _has_only_loopback():
        raise OpenPortError(
            f"{program} would listen on every network interface, and cannot be told not to; "
            f"{remedy}allow it with pytest's --muster-open-ports or muster launch's --open-ports"
        )


def _has_only_loopback() -> bool:
    import psutil

    return all(
        ipaddress.ip_address(each.address.partition("%")[0]).is_loopback
        for addresses in psutil.net_if_addrs().values()
        for each in addresses
        if each.family in (socket.AF_INET, socket.AF_INET6)
    )
