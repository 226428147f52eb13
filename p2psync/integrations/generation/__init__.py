"""What the engines share of generating, so that a request means the same on each.

- `prompt_tokens`: turns a prompt of any kind into token ids.
- `growing_rollout`: collects one sample's tokens, ends it at a stop string, and streams it.
- `text_stream`: turns tokens into text as they come.
- `tokenizer`: loads a version's tokenizer.

It may import `client` and the packages beneath it. It imports no torch, and Transformers only to load a tokenizer.
"""
