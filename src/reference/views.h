// The layers that read through views, and the norm. Each runs for one whole image.
#pragma once

#include "reference/image.h"

namespace ci8::reference {

void RunRearrange(const Layer& layer, const Image& image);
void RunEmbedding(const Layer& layer, const Image& image);
void RunReduce(const Layer& layer, const Image& image);
void RunNormalize(const Layer& layer, const Image& image);
void RunProduct(const Layer& layer, const Image& image);
void RunAttention(const Layer& layer, const Image& image);
void RunTopK(const Layer& layer, const Image& image);
void RunFind(const Layer& layer, const Image& image);
void RunSuppress(const Layer& layer, const Image& image);

}  // namespace ci8::reference
