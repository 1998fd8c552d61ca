"""Download the models, before the network goes: those that are named, or else the demo and its original."""

import sys

from latentserve.workers.checkpoint.locate import DEMO_ORIGINAL, locate
from latentserve.workers.protocol.startup import Options

for model in sys.argv[1:] or [Options().model, DEMO_ORIGINAL]:
    locate(Options(model))
