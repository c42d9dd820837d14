#pragma once

#include "core/top_blocks.hpp"

namespace spanattn::cpu {

void choose_blocks_on_host(const BlockChoice& choice, int threads);

}  // namespace spanattn::cpu
