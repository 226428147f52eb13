"""The built-in server, which `p2psync serve` runs when it is given no command: Transformers behind OpenAI's API.

- `engine`: the server as an `Engine`.
- `api_backend`: the model, as the OpenAI-compatible API uses it.
- `batcher`: runs requests, together where they allow it.
- `shared_model`: lends the model to requests, and updates it between them.
- `model_lock`: the order in which requests and updates get the model.
- `model_builder`: loads a version in full, and runs the proof of updates in place.
- `live_model`: one loaded model, and writing later versions into it.
- `loading`: builds a model or an adapter with Transformers and PEFT.
- `sampler`: runs the model on a batch of samples.
- `drawing`: draws each sample's next token.

It may import `openai_api`, `generation`, `serving`, `tensors`, `client` and the packages beneath those. `engine` can
be imported without Transformers, and imports Starlette and Uvicorn only for a port.
"""
