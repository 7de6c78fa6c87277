"""The ports that a test's own processes listen on, and what they tell a client that lacks the key."""

import contextlib
import socket
import ssl

import psutil
import pytest


def listening(pid):
    """The addresses of a process and all that it started."""
    found = set()
    for process in [parent := psutil.Process(pid), *parent.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {tuple(each.laddr) for each in process.net_connections() if each.status == "LISTEN"}
    return found


def assert_turned_away(address):
    with socket.create_connection(address, 60) as plain, contextlib.suppress(ConnectionResetError):
        plain.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert plain.recv(100)[:1] in (b"", b"\x15")  # nothing, or TLS's alert
    keyless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    keyless.check_hostname, keyless.verify_mode = False, ssl.CERT_NONE
    with (
        socket.create_connection(address, 60) as plain,
        keyless.wrap_socket(plain) as connection,
        pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"),
    ):
        connection.recv(100)


def assert_only_keys_admit(pid, count):
    addresses = listening(pid)
    ports = {port for _, port in addresses}
    assert len(ports) == count, addresses
    for port in ports:
        assert_turned_away(("127.0.0.1", port))
    return addresses
