"""The GPU benchmark, on random weights. It needs no network, PyTriton or compiled extension."""
