"""The OpenAI-compatible API of the built-in server and of the gateway, in the order in which a request passes through.

- `server`: the socket, and Uvicorn's thread.
- `routes`: the routes, the API key, and the limits on requests.
- `requests`: parses a request's body.
- `backend`: what the API needs of whatever generates.
- `completing`: waits for one request's outcomes, and answers whole or as a stream.
- `tool_calls`: finds the calls in a completion, and the constraint that forces one.
- `responses`: builds the reply, or the chunks of its stream.

It may import `generation`, `serving`, `client` and the packages beneath those. It imports no torch.
"""
