"""Time and memory of `ds_overlay report` on long traces, made by repeating a recorded one."""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SAMPLE = Path(__file__).resolve().parents[2] / "tests/data/zero2-stock-rank0.json.gz"


def write_long_trace(path: Path, nbytes: float) -> None:
    events = [event for event in json.loads(gzip.decompress(SAMPLE.read_bytes()))["traceEvents"] if "ts" in event]
    period = max(event["ts"] + event.get("dur", 0) for event in events) - min(event["ts"] for event in events)
    launches = max(event.get("args", {}).get("correlation", 0) for event in events)
    with path.open("w") as file:
        file.write('{"traceEvents": [')
        while file.tell() < nbytes:
            file.write(json.dumps(events)[1:-1] + ",\n")
            for event in events:
                event["ts"] += period
                if "correlation" in event.get("args", ()):
                    event["args"]["correlation"] += launches
        file.write("{}]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.25, 1])
    for size in parser.parse_args().gigabytes:
        with tempfile.TemporaryDirectory() as folder:
            write_long_trace(Path(folder, "trace.json"), size * 1e9)
            start = time.perf_counter()
            command = [sys.executable, "-m", "deepspeed_overlay", "report", folder]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            if status:
                sys.exit("report.py: the report failed")
        seconds, on_cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
        print(f"{size:g} GB: {seconds:.1f} s, {on_cpu:.1f} s of CPU time, {usage.ru_maxrss / 1000:.0f} MB of memory")


if __name__ == "__main__":
    main()
