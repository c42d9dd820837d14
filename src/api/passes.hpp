// The entries of an attention call. Each validates it, asks route() once, and acts on the answer.
#pragma once

#include <spanattn/spanattn.h>

namespace spanattn::api {

spanattn_dispatch prepare(const spanattn_call* call);
void make_plan(const spanattn_call* call);
void quantise(const spanattn_call* call);
void run(const spanattn_call* call, bool is_backward);

}  // namespace spanattn::api
