"""An episode of two turns through the gateway, with the stock `openai` client: the model calls a tool, and answers.

It needs a running gateway, and a model whose chat template takes tools, such as Qwen3.

python examples/tool_episode.py --url http://127.0.0.1:8000/v1
"""

import argparse
import json
import os

import openai

QUESTION = "What is 19 times 23?"
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
TOOLS = [
    {"type": "function", "function": {"name": "multiply", "description": "Gives a times b.", "parameters": NUMBERS}}
]


def run_tool(arguments: str) -> str:
    try:
        given = json.loads(arguments)
        return str(int(given["a"]) * int(given["b"]))
    except (ValueError, LookupError, TypeError):  # a model in training writes anything
        return "multiply takes two integers, a and b"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    client = openai.OpenAI(base_url=parser.parse_args().url, api_key=os.environ.get("P2PSYNC_API_KEY", "none"))
    options = {"model": "policy", "tools": TOOLS, "temperature": 0, "max_completion_tokens": 100}
    options["extra_body"] = {"chat_template_kwargs": {"enable_thinking": False}}

    messages = [{"role": "user", "content": QUESTION}]
    for _ in range(2):
        reply = client.chat.completions.create(messages=messages, **options)
        choice = reply.choices[0]
        # A trainer would keep `choice.token_ids`, and ask for `logprobs` too.
        print(f"Version {reply.weight_version} wrote {len(choice.token_ids)} tokens: {choice.message.content or ''}")
        if not choice.message.tool_calls:
            return
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            result = run_tool(call.function.arguments)
            print(f"{call.function.name}({call.function.arguments}) = {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


if __name__ == "__main__":
    main()
