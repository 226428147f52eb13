"""Taking a completion apart with the parsers that the user has given vLLM, as with --tool-call-parser."""

from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

from p2psync.protocol.rollouts import ParsedMessage, Rollout, Sampling, ToolCall


def parse_message(state: Any, tokenizer: Any, sampling: Sampling, rollout: Rollout) -> ParsedMessage | None:
    """Returns None if vLLM has no parser for tool calls, or if that fails. The asker then looks for them itself."""
    chat = getattr(state, "openai_serving_chat", None)
    if chat is None or chat.parser_cls is None or not chat.enable_auto_tools:
        return None
    try:
        request = ChatCompletionRequest(messages=[], tools=sampling.tools, tool_choice="auto")
        parser = chat._make_parser(request, tokenizer, sampling.chat_template_kwargs)
        text = rollout.text
        tokens = rollout.completion_ids
        if not parser.adjust_request(request).skip_special_tokens and not sampling.stop:  # its markers are special
            text = tokenizer.decode(tokens[:-1] if rollout.finish_reason == "stop" else tokens)
        thought, content, calls = parser.parse(text, request, enable_auto_tools=True, model_output_token_ids=tokens)
    except Exception:  # a model in training writes anything
        return None
    return ParsedMessage(content, thought, [ToolCall(call.name, call.arguments) for call in calls or []])
