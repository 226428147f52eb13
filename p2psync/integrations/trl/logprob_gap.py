"""How far the logprobs of quantised workers are from the trainer's own, for the trainer's logs."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from p2psync.protocol.rollouts import Rollout

METRIC = "p2psync/logprob_gap"
_ROLLOUTS = 4  # on each rank, since each costs a forward pass


def log_logprob_gap(trainer: Any, rollouts: list[Rollout], sampling: Mapping[str, Any]) -> None:
    """Logs the mean distance for a sampled token, over some of the rollouts. Every rank must call it."""
    model = trainer.model
    mode = "train" if model.training else "eval"
    modes = {module: module.training for module in model.modules()}
    chosen = rollouts[:: max(len(rollouts) // _ROLLOUTS, 1)][:_ROLLOUTS]
    model.eval()  # workers have no dropout
    try:
        gaps = torch.cat([_gaps(model, rollout, sampling, trainer.accelerator.device) for rollout in chosen])
    finally:
        for module, was_training in modes.items():
            module.training = was_training
    sums = trainer.accelerator.reduce(torch.stack([gaps.sum(), gaps.new_tensor(len(gaps))]))
    trainer._metrics[mode][METRIC].append((sums[0] / sums[1]).item())


@torch.no_grad()
def _gaps(model: Any, rollout: Rollout, sampling: Mapping[str, Any], device: torch.device) -> torch.Tensor:
    tokens = torch.tensor([rollout.prompt_ids + rollout.completion_ids], device=device)
    completion = tokens[0, len(rollout.prompt_ids) :, None]
    logits = model(input_ids=tokens, use_cache=False).logits[0, len(rollout.prompt_ids) - 1 : -1].float()
    if (penalty := sampling.get("repetition_penalty", 1.0)) != 1:
        penalise: Any = RepetitionPenaltyLogitsProcessor(float(penalty))
        rows = enumerate(logits, len(rollout.prompt_ids))
        logits = torch.cat([penalise(tokens[:, :length], row[None]) for length, row in rows])
    logits[: sampling.get("min_tokens", 0), sampling["stop_token_ids"]] = -torch.inf
    logits /= sampling.get("temperature", 1.0) or 1.0
    own: torch.Tensor = logits.gather(1, completion)[:, 0] - _log_of_kept_mass(logits, sampling)
    return (own - torch.tensor(rollout.logprobs, device=device)).abs()


def _log_of_kept_mass(logits: torch.Tensor, sampling: Mapping[str, Any]) -> torch.Tensor:
    """A worker's logprobs are among the tokens that truncation leaves, so the trainer's must be too."""
    kept: Any = logits
    is_sampled = sampling.get("temperature", 1.0) > 0
    if is_sampled and sampling.get("min_p"):
        kept = MinPLogitsWarper(sampling["min_p"])(None, kept)
    if is_sampled and sampling.get("top_k", 0) > 0:
        kept = TopKLogitsWarper(sampling["top_k"])(None, kept)
    if is_sampled and sampling.get("top_p", 1.0) < 1:
        kept = TopPLogitsWarper(sampling["top_p"])(None, kept)
    return torch.logsumexp(kept, dim=1)
