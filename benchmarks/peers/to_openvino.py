"""Writes a checkpoint as OpenVINO IR, fp16 or int8, with the exporter that OpenVINO GenAI recommends."""

import subprocess
import sys
from pathlib import Path


def main(source: str, destination: str, weight_format: str) -> None:
    exporter = Path(sys.executable).with_name("optimum-cli")
    options = ["--model", source, "--task", "text-generation-with-past", "--weight-format", weight_format]
    subprocess.run([exporter, "export", "openvino", *options, destination], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
