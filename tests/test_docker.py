import re
from pathlib import PurePosixPath

import yaml

from tests.engine.support import ROOT


def test_the_cuda_images_user_owns_the_volume_that_holds_the_compiled_kernels():
    _, *stages = re.split(r"^FROM .* AS (\S+)$", (ROOT / "docker/Dockerfile").read_text(), flags=re.MULTILINE)
    steps = dict(zip(stages[::2], stages[1::2], strict=True))
    (volume,) = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]["cuda"]["volumes"]
    mounted, user = volume.partition(":")[2], re.search(r"^USER (\w+)", steps["cuda"], re.MULTILINE)[1]
    assert re.search(rf"install -d -o {user} .*-m 7\d\d {mounted}\s", steps["server"])
    for variable in ("TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
        assert PurePosixPath(re.search(rf"{variable}=(\S+)", steps["cuda"])[1]).is_relative_to(mounted)
