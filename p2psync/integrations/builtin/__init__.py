"""The built-in server, which `p2psync serve` runs when it is given no command: Transformers behind OpenAI's API.

- `engine`: the server as an `Engine`.
- `http/`: the OpenAI-compatible API.
- `shared_model`: lends the model to requests, and updates it between them.
- `model_lock`: the order in which requests and updates get the model.
- `model_builder`: loads a version in full, and runs the proof of updates in place.
- `live_model`: one loaded model, and writing later versions into it.
- `loading`: builds a model, an adapter or a tokenizer with Transformers and PEFT.
- `sampler`: generates tokens and logprobs.

It may import `serving`, `tensors`, `client` and the packages beneath those. `engine` can be imported without
Transformers, and only `http/` imports Starlette and Uvicorn.
"""
