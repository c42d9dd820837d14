#pragma once

#include <spanattn/spanattn.h>

namespace spanattn::api {

size_t prepare_top_blocks(const spanattn_block_choice* call);
void choose_top_blocks(const spanattn_block_choice* call);

}  // namespace spanattn::api
