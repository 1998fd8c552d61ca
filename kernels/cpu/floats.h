// The codecs of FLOAT32, BF16, FP8 and NARROW weights. One without `round` reads float32 activations as they are.
#pragma once
#include "codec.h"

extern const Codec float_codecs[WIDENED];
