"""The routes that change a running model. They are off unless the server is started with them."""
