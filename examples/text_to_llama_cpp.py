"""From text to an answer from llama.cpp, in one run: pretraining, extension, conversations, and then MXFP4.

python examples/text_to_llama_cpp.py [overrides]

It needs the `gguf` extra, and `llama-completion` on the PATH. The conversations are made up here, about the calendar.
"""

import calendar
import json
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import gptoss_train

QUESTIONS = ("Which {unit} comes {side} {name}?", "What is the {unit} {side} {name}?", "Name the {unit} {side} {name}.")
STAGES = [
    "+stages.chat={seq_len:256,batch_tokens:1024,steps:200,lr:2e-3,mixture:{chats:{weight:3},main:{weight:1}}}",
    "+stages.serve={steps:40,lr:3e-4,schedule:linear,final_lr_ratio:0,quantize:mxfp4}",
]


def conversations() -> Iterator[list[dict[str, str]]]:
    for unit, names in (("day", list(calendar.day_name)), ("month", calendar.month_name[1:])):
        for number, name in enumerate(names):
            for side, other in (("before", names[number - 1]), ("after", names[(number + 1) % len(names)])):
                for question in QUESTIONS:
                    yield [
                        {"role": "user", "content": question.format(unit=unit, side=side, name=name)},
                        {"role": "assistant", "thinking": f"One {side} {name}.", "content": f"It is {other}."},
                    ]


if __name__ == "__main__":
    config = gptoss_train.compose(
        [
            "run.dir=runs/text_to_llama_cpp",
            "+data.sources.chats={kind:chat,paths:[chats.jsonl]}",
            *STAGES,
            *sys.argv[1:],
        ]
    )
    chats, served = Path(f"{config.run.dir}-chats.jsonl"), Path(f"{config.run.dir}-gguf")
    chats.parent.mkdir(parents=True, exist_ok=True)
    chats.write_text("".join(json.dumps({"messages": each}) + "\n" for each in conversations()))
    config.data.sources["chats"].paths = [str(chats)]
    if not (result := gptoss_train.train(config)).finished:
        sys.exit()

    places = [f"{key}={json.dumps(str(path))}" for key, path in (("source", result.dir), ("out", served))]
    subprocess.run(
        [sys.executable, "-m", "gptoss_train", "export", *places, "format=gguf", "overwrite=true"], check=True
    )

    ask = ["llama-completion", "-m", str(served / "model.gguf"), "--jinja", "--single-turn", "--temp", "0", "-n", "64"]
    ask += ["--no-display-prompt", "-p", "Which day comes after Monday?"]
    print(shlex.join(ask), flush=True)
    if shutil.which(ask[0]):
        print(subprocess.run(ask, capture_output=True, check=True).stdout.decode(errors="replace").strip())
    else:
        print("Install llama.cpp to run that, as with `micromamba install -c conda-forge llama.cpp`.")
