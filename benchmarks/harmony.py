"""Does our harmony template write what OpenAI's own library does?

    python -m benchmarks.harmony

It needs `pip install openai-harmony`, which downloads its vocabulary unless TIKTOKEN_ENCODINGS_BASE names a folder with
o200k_base.tiktoken. The texts are compared, markers included, for training and as a prompt for the last turn.
"""

import json
from collections.abc import Iterator

import openai_harmony as theirs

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
RULE, ASKED = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "How high is the sea in Brést?"}
ANSWERED = {"role": "assistant", "content": "Four metres."}
REASONED = ANSWERED | {"thinking": "It is spring tide."}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"place": "Brést"}}}
CALLED = {"role": "assistant", "thinking": "Look it up.", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "tide", "content": '{"height": 4}'}
WRAPPED = [{"type": "function", "function": tool} for tool in TOOLS]
CASES: dict[str, Conversation] = {
    "An answer": {"messages": [ASKED, ANSWERED]},
    "Instructions and reasoning": {"messages": [RULE, ASKED, REASONED]},
    "An earlier answer": {"messages": [ASKED, REASONED, ASKED, REASONED]},
    "A call": {"messages": [ASKED, CALLED], "tools": WRAPPED},
    "A call and its result": {"messages": [RULE, ASKED, CALLED, RESULT, REASONED], "tools": WRAPPED},
    "An earlier call": {"messages": [RULE, ASKED, CALLED, RESULT, REASONED, ASKED, ANSWERED], "tools": WRAPPED},
}


def their_messages(conversation: Conversation) -> Iterator[theirs.Message]:
    say, messages = theirs.Message.from_role_and_content, conversation["messages"]
    developer = theirs.DeveloperContent.new()
    if messages[0] is RULE:
        developer = developer.with_instructions(RULE["content"])
    if "tools" in conversation:
        developer = developer.with_function_tools([theirs.ToolDescription.new(**tool) for tool in TOOLS])
    if messages[0] is RULE or "tools" in conversation:
        yield say(theirs.Role.DEVELOPER, developer)
    for message in messages:
        if message["role"] == "user":
            yield say(theirs.Role.USER, message["content"])
        elif message["role"] == "tool":
            author = theirs.Author.new(theirs.Role.TOOL, f"functions.{message['name']}")
            result = theirs.Message.from_author_and_content(author, message["content"])
            yield result.with_channel("commentary").with_recipient("assistant")
        elif message["role"] == "assistant":
            if "thinking" in message:
                yield say(theirs.Role.ASSISTANT, message["thinking"]).with_channel("analysis")
            for call in (each["function"] for each in message.get("tool_calls", ())):
                asking = say(theirs.Role.ASSISTANT, json.dumps(call["arguments"], ensure_ascii=False))
                asking = asking.with_channel("commentary").with_recipient(f"functions.{call['name']}")
                yield asking.with_content_type("<|constrain|>json")
            if "content" in message:
                yield say(theirs.Role.ASSISTANT, message["content"]).with_channel("final")


def main() -> None:
    encoding = theirs.load_harmony_encoding(theirs.HarmonyEncodingName.HARMONY_GPT_OSS)
    template, differing = ChatTemplate(harmony.template(), {}), []
    print_header("Conversation", "For training", "As a prompt")
    for name, whole in CASES.items():
        begun = whole | {"messages": whole["messages"][:-1]}
        finished, asking = (theirs.Conversation.from_messages(list(their_messages(each))) for each in (whole, begun))
        # By default it drops the reasoning before a first answer even if that is the last, and the one to be learned.
        dropping = theirs.RenderConversationConfig(auto_drop_analysis=REASONED in begun["messages"])
        pairs = [
            (template.render(whole), encoding.render_conversation_for_training(finished, dropping)),
            (template.render(begun, True), encoding.render_conversation_for_completion(asking, theirs.Role.ASSISTANT)),
        ]
        texts = [(strip_generation_tags(ours), encoding.decode(ids)) for ours, ids in pairs]
        print_row(name, *("equal" if ours == other else "differs" for ours, other in texts))
        differing += [pair for pair in texts if pair[0] != pair[1]]
    for ours, other in differing:
        print(f"\nOurs:   {ours!r}\nTheirs: {other!r}")
    raise SystemExit(bool(differing))


if __name__ == "__main__":
    main()
