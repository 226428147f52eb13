"""Transformers' models and configs. Transformers is optional, and no code that a config names is ever run.

- `config_json`: parses a config.json.
- `config_files`: makes the config files that a live model is published with.
- `architecture`: asks Transformers in which dtype it would load each tensor.
- `weight_count`: tells whether a version has as many weights as its config needs.
- `empty_model`: builds a model on the meta device, for the last two to inspect.

Importing `empty_model` imports Transformers, and importing `config_files` imports torch. The others import those only
when they are asked something. It may import only the modules directly in `tensors`.
"""
