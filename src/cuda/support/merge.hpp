#pragma once

#include "core/merge.hpp"

namespace spanattn::cuda {

// One launch, which reads and writes each element once.
void merge_on_device(const Merging& merging, int device, void* stream);

}  // namespace spanattn::cuda
