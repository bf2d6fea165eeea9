"""Opens the server's sockets, unless that would offer them to a network with no key."""

import ipaddress
import os
import socket

from ..errors import InputError
from ..options import label
from .options import KEY_VARIABLE, ServeOptions


def listen_all(options: ServeOptions) -> list[socket.socket]:
    """On --port, and then on any --webui-port."""
    first = listen(options)
    if options.webui_port in (None, first.getsockname()[1]):
        return [first]
    try:
        return [first, listen(options, "webui_port")]
    except InputError:
        first.close()
        raise


def listen(options: ServeOptions, port_option: str = "port") -> socket.socket:
    port = getattr(options, port_option)
    try:
        found = socket.getaddrinfo(options.host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {options.host} is not an address or a known name: {error}") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not (ipaddress.ip_address(address[0]).is_loopback or options.api_key or options.allow_unauthenticated):
        raise InputError(
            f"--host {options.host} lets other machines in; give --api-key (or set {KEY_VARIABLE}), "
            "or --allow-unauthenticated if anyone who can reach it may use it"
        )
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise InputError(f"cannot listen on --host {options.host} {label(port_option)} {port}: {reason}") from None
    # Connections inherit this. Without it, a reply's body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
