"""PyTriton's Triton server, behind a front that bounds its input and with a proxy that lets requests overlap.

    client ── front/ ══ tritonserver ── proxy/model.py ══ dispatcher.py ── the bound callable
              (here)    (process.py)    (Triton's stub)   (here)

`══` is a Unix socket in a folder that only our user can enter. The front holds the public ports, so they stay open
while `supervisor.py` replaces a Triton that has died.
"""
