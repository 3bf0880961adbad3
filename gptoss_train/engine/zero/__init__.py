"""The DeepSpeed adapter. Every use of DeepSpeed, and of its private names, is in this package.

Importing it also quietens DeepSpeed and shortens its start, in ways for which it has no setting.
"""

import logging
import warnings

import deepspeed
import deepspeed.runtime.bf16_optimizer
import deepspeed.runtime.compiler

logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
# DeepSpeed calls collectives that torch has renamed, which would print a warning at every step.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
# Its barriers name no device. The groups have been used by then, so torch takes the right one.
warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context", UserWarning)

# This function prints memory reports without going through the logger.
deepspeed.runtime.bf16_optimizer.see_memory_usage = lambda message, force=False: None
# Without this, the first start on a CPU spends two minutes compiling a shared-memory collective.
deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
# DeepSpeed's step imports its own Muon optimizer, which we never use. The decorators in that module would spend seconds
# importing a compiler.
deepspeed.runtime.compiler.compile = lambda: lambda function: function
