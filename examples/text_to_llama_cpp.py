"""Take a tiny model from raw text to an answer from llama.cpp.

    python examples/text_to_llama_cpp.py [overrides]

One run pretrains the model, extends its context, fine-tunes it on generated conversations about the calendar, and
trains it in MXFP4. The script then exports it to GGUF, which needs the `gguf` extra. If `llama-completion` is on the
PATH, it asks the model a question.
"""

import calendar
import importlib.util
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
    """Yield a question and its answer about the neighbours of each day and each month."""
    for unit, names in (("day", list(calendar.day_name)), ("month", calendar.month_name[1:])):
        for number, name in enumerate(names):
            neighbours = {"before": names[number - 1], "after": names[(number + 1) % len(names)]}
            for side, other in neighbours.items():
                for question in QUESTIONS:
                    yield [
                        {"role": "user", "content": question.format(unit=unit, side=side, name=name)},
                        {"role": "assistant", "thinking": f"One {side} {name}.", "content": f"It is {other}."},
                    ]


if __name__ == "__main__":
    if importlib.util.find_spec("gguf") is None:
        sys.exit("The export at the end needs the gguf extra. Install it with: launch/setup.sh gguf")

    config = gptoss_train.compose(
        [
            "run.dir=runs/text_to_llama_cpp",
            "+data.sources.chats={kind:chat,paths:[chats.jsonl]}",
            *STAGES,
            *sys.argv[1:],
        ]
    )
    chats = Path(f"{config.run.dir}-chats.jsonl")
    served = Path(f"{config.run.dir}-gguf")
    chats.parent.mkdir(parents=True, exist_ok=True)
    chats.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations()))
    config.data.sources["chats"].paths = [str(chats)]
    result = gptoss_train.train(config)
    if not result.finished:
        sys.exit()

    # JSON's quotes keep Hydra from parsing the characters of a path.
    paths = [f"source={json.dumps(str(result.dir))}", f"out={json.dumps(str(served))}"]
    subprocess.run(
        [sys.executable, "-m", "gptoss_train", "export", *paths, "format=gguf", "overwrite=true"], check=True
    )

    ask = ["llama-completion", "-m", str(served / "model.gguf"), "--jinja", "--single-turn", "--temp", "0", "-n", "64"]
    ask += ["--no-display-prompt", "-p", "Which day comes after Monday?"]
    print(shlex.join(ask), flush=True)
    if shutil.which(ask[0]):
        print(subprocess.run(ask, capture_output=True, check=True).stdout.decode(errors="replace").strip())
    else:
        print("Install llama.cpp to run that, as with `micromamba install -c conda-forge llama.cpp`.")
