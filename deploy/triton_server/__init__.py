"""PyTriton's Triton server, with a proxy that lets requests overlap.

PyTriton's own proxy holds back every request until the batch before it is answered, which defeats
continuous batching. This one hands each request over and returns at once:

    client ── tritonserver ── proxy/model.py ══ Unix socket ══ dispatcher.py ── NonBlockingModel.answer
              (process.py)    (Triton's Python process)        (this process)
"""
