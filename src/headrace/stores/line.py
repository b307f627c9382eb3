"""A TCP connection whose ends prove the cluster's secret. docs/disaggregation.md describes it."""

import hmac
import secrets
import socket
import struct
from types import UnionType
from typing import TypeVar

import msgspec
from msgspec import Struct

Message = TypeVar("Message")

GREETING_S = 5.0
_NONCE_BYTES, _PROOF_BYTES = 16, 32
_LENGTH = struct.Struct("<Q")
_MESSAGE_BYTES = 2**26


class Service(Struct, frozen=True):
    """Each end signs with its role, so that a proof is good for nothing else."""

    greeting: bytes  # with the protocol's version
    listener: str
    caller: str
    title: str


class Line:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(GREETING_S)
        self._socket = connection
        self._buffer = bytearray()

    def greet(self, secret: str | None, service: Service) -> None:
        """The listener speaks first, so a caller writes nothing to any other kind of service."""
        nonces = secrets.token_bytes(_NONCE_BYTES)
        self._socket.sendall(service.greeting + nonces)
        nonces += self._read(_NONCE_BYTES)
        self._check(_proof(secret, service.caller, nonces))
        self._socket.sendall(_proof(secret, service.listener, nonces))

    def answer_greeting(self, secret: str | None, service: Service) -> None:
        if self._read(len(service.greeting)) != service.greeting:
            raise OSError(f"it is not {service.title} of this version")
        own = secrets.token_bytes(_NONCE_BYTES)
        nonces = bytes(self._read(_NONCE_BYTES)) + own
        self._socket.sendall(own + _proof(secret, service.caller, nonces))
        self._check(_proof(secret, service.listener, nonces))

    def send(self, data: bytes | memoryview) -> None:
        self._socket.sendall(_LENGTH.pack(len(data)))
        self._socket.sendall(data)

    def receive(self, most_bytes: int) -> memoryview:
        """Valid until the next call."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if length > most_bytes:
            raise OSError("it sent too much")
        return self._read(length)

    def tell(self, message: object) -> None:
        self.send(msgspec.msgpack.encode(message))

    def hear(self, kind: type[Message] | UnionType) -> Message:
        try:
            return msgspec.msgpack.decode(self.receive(_MESSAGE_BYTES), type=kind)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise OSError("it sent a malformed message") from None

    def _check(self, proof: bytes) -> None:
        try:
            if hmac.compare_digest(self._read(_PROOF_BYTES), proof):
                return
        except ConnectionError:
            pass
        raise OSError("its --cluster-secret is not the same")

    def _read(self, length: int) -> memoryview:
        if len(self._buffer) < length:
            self._buffer = bytearray(length)
        view = rest = memoryview(self._buffer)[:length]
        while rest:
            if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError("it closed the connection")
            rest = rest[count:]
        return view


def _proof(secret: str | None, role: str, nonces: bytes) -> bytes:
    key = (secret or "").encode(errors="surrogateescape")
    return hmac.digest(key, role.encode() + nonces, "sha256")
