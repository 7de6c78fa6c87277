"""The key by which the processes of a job know each other: one file, with a private key and its certificate.

Both ends of a connection show that certificate, and trust no other.
"""

import contextlib
import datetime
import os
import ssl
import tempfile
from pathlib import Path

from volnet.errors import InputError


def key_path() -> Path:
    return Path(os.environ.get("VOLNET_KEY") or "~/.config/volnet/key.pem").expanduser()


def ensure_key(path: Path) -> Path:
    """Make the key unless it is there, as several processes may at once, and see that it is private."""
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder, contextlib.suppress(FileExistsError):
                (new := Path(folder, "key")).touch(0o600)
                new.write_bytes(_new_key())
                os.link(new, path)
        status = path.stat()
        tls_context(path, server=True)
    except OSError as error:
        raise InputError(
            f"{path} cannot serve as the workers' key: {error.strerror or error}. "
            "Set VOLNET_KEY to a new file in a folder that every machine sees."
        ) from None
    if os.name == "posix" and status.st_mode & 0o077:
        raise InputError(f"Other users can read or change the key {path}. Run: chmod 600 {path}")
    return path


def tls_context(key: Path, *, server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_verify_locations(key)
    context.load_cert_chain(key)
    if server:
        context.num_tickets = 0  # a socket that is closed with a ticket unread drops what it has yet to send
    return context


def _new_key() -> bytes:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=volnet")
    always = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1)  # whatever the machines' clocks say
    certificate = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *always)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private + certificate.sign(key, hashes.SHA256()).public_bytes(pem)
