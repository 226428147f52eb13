"""Transformers' models and configs. Transformers is optional, and no code that a config names is ever run.

- `config_json`: parses a config.json.
- `config_files`: makes the config files that a live model is published with.
- `conversions`: traces how Transformers renames, joins and cuts tensors as it saves and loads them.
- `blueprint`: the empty model of a config, and the names that its tensors have in memory and in checkpoints.
- `saved_names`: the names and layouts under which a model, a mapping or a stream is published.
- `adapters`: the names that a live PEFT model's tensors have in an adapter's file.
- `architecture`: asks Transformers in which dtype it would load each tensor.
- `weight_count`: tells whether a version has as many weights as its config needs.
- `empty_model`: builds a model on the meta device, for the others to inspect.

Importing `empty_model` imports Transformers, and importing `config_files`, `saved_names` or `adapters` imports torch.
The others import those only when they are asked something. It may import `rearranging` and the modules directly in
`tensors`.
"""
