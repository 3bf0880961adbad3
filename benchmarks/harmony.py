"""Does our harmony template write what OpenAI's own library does?

    python -m benchmarks.harmony

It needs `pip install openai-harmony`, which downloads its vocabulary unless TIKTOKEN_ENCODINGS_BASE names a folder with
o200k_base.tiktoken. The texts are compared, markers included, for training and as a prompt for the last turn.
"""

import json
from collections.abc import Iterator

import openai_harmony as reference

from benchmarks.experiments.trials import print_header, print_row
from gptoss_train.data.chat import harmony
from gptoss_train.data.chat.messages import Conversation
from gptoss_train.data.chat.template import ChatTemplate, strip_generation_tags

FIELDS = {
    "place": {"type": "string", "description": "A town"},
    "unit": {"type": "string", "enum": ["m", "ft"], "default": "m"},
    "days": {"type": "array", "items": {"type": "integer"}},
    "exact": {"type": "boolean", "default": False},
    "near": {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]},
}
TOOLS = [
    {"name": "tide", "description": "The tide.", "parameters": {"type": "object", "properties": FIELDS}},
    {"name": "now", "description": "The time."},
]
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "How high is the sea in Brést?"}
ANSWER = {"role": "assistant", "content": "Four metres."}
REASONED_ANSWER = ANSWER | {"thinking": "It is spring tide."}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"place": "Brést"}}}
TOOL_CALL = {"role": "assistant", "thinking": "Look it up.", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "tide", "content": '{"height": 4}'}
TOOL_SPECS = [{"type": "function", "function": tool} for tool in TOOLS]
CASES: dict[str, Conversation] = {
    "An answer": {"messages": [QUESTION, ANSWER]},
    "Instructions and reasoning": {"messages": [SYSTEM, QUESTION, REASONED_ANSWER]},
    "An earlier answer": {"messages": [QUESTION, REASONED_ANSWER, QUESTION, REASONED_ANSWER]},
    "A call": {"messages": [QUESTION, TOOL_CALL], "tools": TOOL_SPECS},
    "A call and its result": {"messages": [SYSTEM, QUESTION, TOOL_CALL, RESULT, REASONED_ANSWER], "tools": TOOL_SPECS},
    "An earlier call": {
        "messages": [SYSTEM, QUESTION, TOOL_CALL, RESULT, REASONED_ANSWER, QUESTION, ANSWER],
        "tools": TOOL_SPECS,
    },
}


def reference_messages(conversation: Conversation) -> Iterator[reference.Message]:
    """Yield a conversation as the messages of OpenAI's library."""
    make_message = reference.Message.from_role_and_content
    messages = conversation["messages"]
    developer = reference.DeveloperContent.new()
    if messages[0] is SYSTEM:
        developer = developer.with_instructions(SYSTEM["content"])
    if "tools" in conversation:
        developer = developer.with_function_tools([reference.ToolDescription.new(**tool) for tool in TOOLS])
    if messages[0] is SYSTEM or "tools" in conversation:
        yield make_message(reference.Role.DEVELOPER, developer)
    for message in messages:
        if message["role"] == "user":
            yield make_message(reference.Role.USER, message["content"])
        elif message["role"] == "tool":
            author = reference.Author.new(reference.Role.TOOL, f"functions.{message['name']}")
            result = reference.Message.from_author_and_content(author, message["content"])
            yield result.with_channel("commentary").with_recipient("assistant")
        elif message["role"] == "assistant":
            if "thinking" in message:
                yield make_message(reference.Role.ASSISTANT, message["thinking"]).with_channel("analysis")
            for tool_call in message.get("tool_calls", ()):
                call = tool_call["function"]
                asking = make_message(reference.Role.ASSISTANT, json.dumps(call["arguments"], ensure_ascii=False))
                asking = asking.with_channel("commentary").with_recipient(f"functions.{call['name']}")
                yield asking.with_content_type("<|constrain|>json")
            if "content" in message:
                yield make_message(reference.Role.ASSISTANT, message["content"]).with_channel("final")


def main() -> None:
    encoding = reference.load_harmony_encoding(reference.HarmonyEncodingName.HARMONY_GPT_OSS)
    template = ChatTemplate(harmony.template(), {})
    differing = []
    print_header("Conversation", "For training", "As a prompt")
    for name, whole in CASES.items():
        prompt = whole | {"messages": whole["messages"][:-1]}
        their_whole = reference.Conversation.from_messages(list(reference_messages(whole)))
        their_prompt = reference.Conversation.from_messages(list(reference_messages(prompt)))
        # By default it drops the reasoning before a first answer even if that is the last, and the one to be learned.
        dropping = reference.RenderConversationConfig(auto_drop_analysis=REASONED_ANSWER in prompt["messages"])
        training_ids = encoding.render_conversation_for_training(their_whole, dropping)
        prompt_ids = encoding.render_conversation_for_completion(their_prompt, reference.Role.ASSISTANT)
        pairs = [
            (strip_generation_tags(template.render(whole)), encoding.decode(training_ids)),
            (strip_generation_tags(template.render(prompt, True)), encoding.decode(prompt_ids)),
        ]
        print_row(name, *("equal" if ours == theirs else "differs" for ours, theirs in pairs))
        differing += [(ours, theirs) for ours, theirs in pairs if ours != theirs]
    for ours, theirs in differing:
        print(f"\nOurs:   {ours!r}\nTheirs: {theirs!r}")
    raise SystemExit(bool(differing))


if __name__ == "__main__":
    main()
