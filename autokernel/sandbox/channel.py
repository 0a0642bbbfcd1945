"""Messages over a socket. A tensor goes straight from the sender's memory to the receiver's."""

import ctypes
import socket
import struct
import time
from typing import Any

from autokernel.sandbox.codec import CodecError, decode, encode

_HEAD = struct.Struct("<QQ")  # bytes of structure, number of blocks
_BLOCK = struct.Struct("<Q?")  # bytes, whether it is a tensor's storage
_STRUCTURE_LIMIT_BYTES = 16 << 20
_BLOCKS_LIMIT = 1 << 16


class Channel:
    """`limit_bytes` marks the other side as untrusted, and bounds each of its messages."""

    def __init__(self, connection: socket.socket, limit_bytes: int | None = None) -> None:
        self.socket = connection
        self._limit_bytes = limit_bytes
        self.deadline: float | None = None  # on the monotonic clock; passing it raises TimeoutError

    def send(self, message: object) -> None:
        structure, blocks = encode(message)
        blocks = [block if isinstance(block, bytes) else block.cpu() for block in blocks]
        table = b"".join(_BLOCK.pack(len(block), not isinstance(block, bytes)) for block in blocks)
        for block in (_HEAD.pack(len(structure), len(blocks)) + table + structure, *blocks):
            if part := _memory(block):
                self._set_timeout()
                self.socket.sendall(part)

    def receive(self) -> Any:
        """Raises EOFError if the other side has gone, and CodecError for what may not be read."""
        size, count = _HEAD.unpack(self._fill(bytearray(_HEAD.size)))
        if self._limit_bytes and (size > _STRUCTURE_LIMIT_BYTES or count > _BLOCKS_LIMIT):
            raise CodecError("too many values")
        table = list(_BLOCK.iter_unpack(self._fill(bytearray(count * _BLOCK.size))))
        if self._limit_bytes and sum(nbytes for nbytes, _ in table) > self._limit_bytes:
            raise CodecError(f"more than {self._limit_bytes >> 20} MiB")
        structure = self._fill(bytearray(size))
        blocks = [self._fill(_storage(n) if is_storage else bytearray(n)) for n, is_storage in table]
        return decode(structure, blocks, trusted=self._limit_bytes is None)

    def _fill(self, block: Any) -> Any:
        rest = _memory(block)
        while len(rest):
            self._set_timeout()
            if not (received := self.socket.recv_into(rest)):
                raise EOFError
            rest = rest[received:]
        return block

    def _set_timeout(self) -> None:
        if self.deadline is not None and self.deadline <= time.monotonic():
            raise TimeoutError
        self.socket.settimeout(self.deadline and max(1e-3, self.deadline - time.monotonic()))


def _storage(nbytes: int) -> Any:
    import torch

    return torch.UntypedStorage(nbytes)


def _memory(block: Any) -> memoryview:
    if isinstance(block, bytes | bytearray):
        return memoryview(block)
    return memoryview((ctypes.c_char * block.nbytes()).from_address(block.data_ptr())).cast("B")
