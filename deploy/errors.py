class ServerError(RuntimeError):
    """The server could not start, or stopped without being asked to. The message is one line."""
