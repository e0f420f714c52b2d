"""Measures two one-core replicas against one, and the tokens/s that the front can relay from simulated replicas."""

import argparse
import sys

from huggingface_hub.utils.tqdm import disable_progress_bars

from benchmarks.machine import describe_hardware
from benchmarks.models import model_folder
from benchmarks.scaling.relay import measure_relay
from benchmarks.scaling.speedup import TARGET, measure_speedup
from engine.host import usable_cores


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--only", choices=["speedup", "relay"])
    parser.add_argument("--quick", action="store_true", help="small runs that only show that it works")
    arguments = parser.parse_args()
    if arguments.only != "relay" and usable_cores() < 2:
        parser.error("two one-core replicas need two cores")
    disable_progress_bars()
    folder = model_folder("135m")
    print(f"{describe_hardware()}\n")
    speedup = None if arguments.only == "relay" else measure_speedup(folder, quick=arguments.quick)
    if arguments.only != "speedup":
        measure_relay(folder, quick=arguments.quick)
    return int(speedup is not None and speedup < TARGET and not arguments.quick)


if __name__ == "__main__":
    sys.exit(main())
