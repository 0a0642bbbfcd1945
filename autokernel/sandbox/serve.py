"""The child's side of a Worker."""

import pickle
import pkgutil
import sys
import traceback
from multiprocessing.connection import Connection

from autokernel.core.errors import SetupError


def send(connection: Connection, message: object) -> None:
    # Connection.send would move tensors to shared memory, where the other side could change them.
    connection.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


def serve(target: str, connection: Connection) -> None:
    hosted = pkgutil.resolve_name(target)()
    while True:
        method, args = connection.recv()
        try:
            send(connection, (None, getattr(hosted, method)(*args)))
        except (SetupError, OSError) as error:
            send(connection, (error, None))
        except Exception as error:
            send(connection, ("".join(traceback.format_exception(error, limit=-4)), None))


if __name__ == "__main__":
    target, descriptor = sys.argv[1:]
    del sys.argv[1:]  # a model file may parse its arguments at import
    serve(target, Connection(int(descriptor)))
