"""The dispatcher, with a bare socket in place of Triton's proxy."""

import asyncio
import logging
import socket
from types import SimpleNamespace

from deploy.triton_server.calls import TAG
from deploy.triton_server.dispatcher import Dispatcher, Proxy
from deploy.triton_server.proxy import channel
from tests.waiting import TIMEOUT_S
from triton_models.deployable import NonBlockingModel


def test_a_stream_that_is_first_to_notice_tritons_death_ends_as_cancelled(caplog):
    async def answer(call):
        yield {}

    async def run():
        model = NonBlockingModel("stream", [], [], answer, decoupled=True, batched=False)
        dispatcher = Dispatcher([model], SimpleNamespace(max_requests_in_flight=1, request_timeout=TIMEOUT_S))
        ours, theirs = socket.socketpair()
        _, writer = await asyncio.open_unix_connection(sock=ours)
        theirs.close()
        with dispatcher.calls.open() as call:
            proxy = Proxy(dispatcher, model, writer)
            proxy.handle((channel.BATCH, [(1, {}, f'{{"{TAG}": "{call.tag}"}}', "")]))
            await asyncio.sleep(0)
            await asyncio.gather(*call.requests)
            return call.first_error

    assert asyncio.run(run()) == ("CANCELLED", "the request was cancelled")
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []
