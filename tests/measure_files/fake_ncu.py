"""Answers as ncu does, in the manner that FAKE_NCU names. It starts no program."""

import csv
import os
import sys
from pathlib import Path

LISTED = ["gpu__time_duration", "sm__throughput", "gpu__compute_memory_throughput"]
VALUES = {
    "gpu__time_duration.sum": "25,172",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed": "20.5",
    "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed": "91",
    "memory_l1_wavefronts_shared": "3200",
    "memory_l1_wavefronts_shared_ideal": "100",
}
DENIED = "==ERROR== ERR_NVGPUCTRPERM - The user does not have permission to access NVIDIA GPU counters"
manner, arguments = os.environ["FAKE_NCU"], sys.argv[1:]


def option(name):
    return arguments[arguments.index(name) + 1]


if "--query-metrics" in arguments:
    print(DENIED if manner == "no rights" else "\n".join(f"{name}   Counter   ns" for name in LISTED))
    sys.exit(manner == "no rights")

print("arguments:", *arguments, "\nkey:", os.environ.get("OPENAI_API_KEY"))
print("candidate:", Path(arguments[-1], "candidate.py").read_text(), '\n"Kernel Name"\n"printed"')
with open(option("--log-file"), "w") as log:
    print("==PROF== Connected to process 7", file=log)
    if manner == "no rights to run":
        print(DENIED, file=log)
    elif manner == "crash":
        print("==ERROR== The application returned an error code (11).", file=log)
    else:
        names = option("--metrics").split(",")
        launch = ["0", 'scale<a, "b">', *(VALUES.get(name, "n/a") for name in names)]
        rows = [["ID", "Kernel Name", *names], ["", "", *("%" for _ in names)], launch]
        csv.writer(log, quoting=csv.QUOTE_ALL).writerows(rows)
