// Each device's record of its first bad value.
#pragma once

#include "core/fault.hpp"

namespace spanattn::cuda {

// For kernels to write to. The device must be current.
FaultRecord* fault_record(int device);

// Empties the record, and does not wait for the device.
Fault take_fault(int device);

}  // namespace spanattn::cuda
