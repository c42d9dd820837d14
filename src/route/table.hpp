#pragma once

#include <span>

#include "core/kernel.hpp"

namespace spanattn::route {

// Every kernel of every back end, whether or not this build has its code.
std::span<const Kernel> kernels();

}  // namespace spanattn::route
