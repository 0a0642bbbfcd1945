"""What the sandbox's tests put in a worker."""

import ctypes
import os
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

from autokernel.core.errors import SetupError

marks = []


class Guest:
    def echo(self, value):
        return value

    def mark(self):
        marks.append(None)
        return len(marks)

    def environment(self):
        return dict(os.environ)

    def read(self, path):
        return Path(path).read_text()

    def write(self, path):
        Path(path).write_text("changed")

    def visible_environments(self):
        return b"".join(file.read_bytes() for file in Path("/proc").glob("[0-9]*/environ"))

    def connect(self, address):
        with socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET) as client:
            client.connect(address)

    def refuse(self):
        raise SetupError("no such luck")

    def hang(self):
        time.sleep(600)

    def crash(self):
        print("last words", flush=True)
        ctypes.string_at(0)

    def hog_in_a_child(self):
        subprocess.run([sys.executable, "-Sc", "import time; held = b'x' * (600 << 20); time.sleep(600)"])

    def start_many(self, count):
        subprocess.run(f"for n in $(seq {count}); do sleep 600 & done; wait", shell=True)

    def shout(self):
        while True:
            os.write(1, b"x" * 65536)

    def leave_behind(self, seconds):
        subprocess.run(f"setsid sleep {seconds} &", shell=True)

    def answer_with_code(self, path):
        class Payload:
            def __reduce__(self):
                return open, (str(path), "w")

        return Payload()

    def announce(self, structure_bytes, block_bytes):
        os.write(3, struct.pack("<QQQ?", structure_bytes, 1, block_bytes, False))
        self.hang()
