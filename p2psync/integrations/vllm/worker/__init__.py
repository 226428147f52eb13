"""What runs in each of vLLM's worker processes.

- `weight_transfer`: writes a version into the model, in place or by a dense reload.
- `version_tensors`: the lent version as torch tensors.
- `derived_tensors`: whether the model computes from its parameters as they are, which writing in place needs.
- `first_parameters`: the parameters as the model's loader first saw them, so that it can be traced.
- `reloading`: the dense reload, of the served model or of its draft.
- `expert_packing`: repacks a mixture's experts after a dense reload.

It may import vLLM, torch, `tensors`, `serving`, `messages` and `version_checks`. vLLM loads it by the name that
`plugins` registers.
"""
