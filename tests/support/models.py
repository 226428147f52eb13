"""A tiny random Llama, and a tokenizer of bytes with a chat template. Nothing is downloaded."""

import tokenizers
import torch
import transformers

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>"]
PAD, START, END = range(3)
VOCABULARY = len(SPECIAL_TOKENS) + 256
CONTEXT = 512
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "pad_token_id": PAD,
    "bos_token_id": START,
    "eos_token_id": END,
}


def tiny_tokenizer():
    symbols = [*SPECIAL_TOKENS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def tiny_model(seed=0, dtype=torch.float32, kind="llama", **settings):
    """`kind` is a model type of Transformers, and `settings` go into its config."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | {"num_key_value_heads": 2} | settings)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def save_tiny(folder, model=None):
    """A checkpoint folder with the tokenizer in it."""
    (tiny_model() if model is None else model).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def nudge(model, seed):
    """Change a tenth of the trainable weights, by enough to show in every logit."""
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.requires_grad:
            is_chosen = torch.rand(weight.shape, generator=generator) < 0.1
            weight += (0.05 * torch.randn(weight.shape, generator=generator) * is_chosen).to(weight.dtype)
    return model
