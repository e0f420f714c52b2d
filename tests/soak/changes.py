"""New weights and adapters, through the admin routes. Each coroutine makes one change, and notes it in the state."""

import random

from tests.soak.checkpoints import ADAPTERS, BROKEN_WEIGHTS, WEIGHTS
from tests.soak.expectations import PASSING, REPLACED, UNLOADED, CallError

_draw = random.Random(3)


async def update_weights(server, state):
    version = state.version.value + 1
    with state.version.changing_to(version):
        reply = await server.json("openai", "/update_weights", {"path": WEIGHTS[version % len(WEIGHTS)]})
    assert reply["weights_version"] == version, f"the update to version {version} gave {reply}"


async def offer_broken_weights(server, _state):
    try:
        await server.fetch("openai", "/update_weights", {"path": BROKEN_WEIGHTS})
    except CallError as error:
        if error.status != 400 or "lm_head" not in error.message:
            raise
    else:
        raise AssertionError("weights with a NaN were accepted")


async def replace_adapter(server, state):
    await _load(server, state, REPLACED, next(each for each in ADAPTERS if each != state.adapters[REPLACED].value))


async def load_adapter(server, state):
    await _load(server, state, PASSING, _draw.choice(ADAPTERS))


async def unload_adapter(server, state):
    with state.adapters[PASSING].changing_to(UNLOADED):
        await server.fetch("openai", "/v1/unload_lora_adapter", {"lora_name": PASSING})


async def _load(server, state, name, path):
    body = {"lora_name": name, "lora_path": path, "load_inplace": state.adapters[name].value != UNLOADED}
    with state.adapters[name].changing_to(path):
        await server.fetch("openai", "/v1/load_lora_adapter", body)


# Each series runs in order, and beside the others. A number is the mean of a pause, in seconds.
SERIES = (
    (0.5, update_weights, 2, update_weights, 1, offer_broken_weights, 1.5),
    (0.5, replace_adapter, 2),
    (load_adapter, 3, unload_adapter, 0.1),
)
CHANGES = (update_weights, offer_broken_weights, replace_adapter, load_adapter, unload_adapter)
