"""The built-in server's OpenAI-compatible API, in the order in which a request passes through it.

- `server`: the socket, and Uvicorn's thread.
- `routes`: the routes, the API key, and the limits on requests.
- `requests`: parses a request's body.
- `completion_job`: generates for one request, on a thread.
- `text_stream`: turns tokens into text, and finds stop strings.
- `responses`: builds the reply, or the chunks of its stream.

It may import `sampler`, `shared_model` and `serving`. Only `builtin.engine` imports it.
"""
