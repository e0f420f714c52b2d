"""`/v1/responses`: a chat in other words, whose turns the server can keep."""
