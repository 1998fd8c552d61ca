// The codecs of FLOAT32, BF16, NARROW and FP8 weights. One without `round` reads float32 activations as they are.
#pragma once
#include "codec.h"

extern const Codec float_codecs[];
