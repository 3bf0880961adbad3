"""Pretrain a tiny model, and then extend its context with the experts frozen.

    python examples/extend_frozen.py [overrides]

`freeze` applies to a whole run, so this takes two runs. The second starts from the first one's weights.
"""

import sys

import gptoss_train

if __name__ == "__main__":
    overrides = ["run.dir=runs/extend_frozen", *sys.argv[1:]]

    config = gptoss_train.compose([*overrides, "run.until=pretrain"])
    config.run.dir += "/pretrain"
    pretrained = gptoss_train.train(config)
    if pretrained.interrupted:
        sys.exit()

    config = gptoss_train.compose([*overrides, "freeze=[experts]"])
    config.run.dir += "/extend"
    config.init_from = str(pretrained.checkpoint)
    del config.stages["pretrain"]
    extended = gptoss_train.train(config)

    before = gptoss_train.load_model(pretrained.dir).state_dict()
    after = gptoss_train.load_model(extended.dir).state_dict()
    changed = sum(weight.numel() for name, weight in after.items() if not weight.equal(before[name]))
    total = sum(weight.numel() for weight in after.values())
    print(f"The extension changed {changed:,} of {total:,} parameters.")
