"""Download the models, before the network goes: those that are named, or else those of `make client-test`."""

import sys

from latentserve.workers.checkpoint.locate import DEMO_ORIGINAL, locate
from latentserve.workers.protocol.startup import Options

for model in sys.argv[1:] or [Options().model, DEMO_ORIGINAL, "HuggingFaceTB/SmolVLM-256M-Instruct"]:
    locate(Options(model))
