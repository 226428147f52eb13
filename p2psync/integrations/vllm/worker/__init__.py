"""What runs in each of vLLM's worker processes.

- `weight_transfer`: writes a version into the model, in place or by a dense reload.
- `version_tensors`: the lent version as torch tensors.
- `expert_packing`: repacks a mixture's experts after a dense reload.

It may import vLLM, torch, `tensors`, `serving`, `messages` and `version_checks`. vLLM loads it by the name that
`plugins` registers.
"""
