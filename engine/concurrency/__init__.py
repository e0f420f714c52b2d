"""The engine thread, and waiting for it from any other thread or event loop. Nothing here knows of requests."""
