"""The child's side of a Worker."""

import pkgutil
import socket
import sys
import traceback

from autokernel.core.errors import SetupError
from autokernel.sandbox.channel import Channel

DESCRIPTOR = 3


def serve(target: str, connection: socket.socket) -> None:
    del sys.argv[1:]  # a model file may parse its arguments at import
    connection.set_inheritable(False)
    channel = Channel(connection)
    hosted = pkgutil.resolve_name(target)()
    while True:
        method, args, contained = channel.receive()
        try:
            channel.send(("value", getattr(hosted, method)(*args)))
        except Exception as error:
            if isinstance(error, SetupError | OSError) and not contained:
                channel.send(("raise", error))
            elif isinstance(error, SetupError):
                channel.send(("setup", str(error)))
            else:
                channel.send(("error", "".join(traceback.format_exception(error, limit=-4))))
        del args


if __name__ == "__main__":
    serve(sys.argv[1], socket.socket(fileno=DESCRIPTOR))
