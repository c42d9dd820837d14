// What the choice of a level needs to know of the processor.
#pragma once

namespace spanattn::cpu {

struct Processor {
  bool has_avx2 = false;
  bool has_avx512 = false;
  bool has_avx512_bf16 = false;
  bool has_amx = false;
  bool is_intel = false;
  // Whether the system lets this process use AMX. Asking enlarges its signal frames, so only a use of AMX asks.
  bool (*permits_amx)() = [] { return false; };
};

const Processor& this_processor();

}  // namespace spanattn::cpu
