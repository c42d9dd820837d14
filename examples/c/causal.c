/* Causal attention in each of two packed sequences, on the CPU. All scores are equal, so a token's output is the mean
 * of the values up to its own. */
#include <spanattn/spanattn.h>
#include <stdio.h>
#include <stdlib.h>

enum { kTokens = 7, kHeadSize = 4 };

static void check(spanattn_status status) {
  if (status == SPANATTN_OK) return;
  fprintf(stderr, "spanattn: %s\n", spanattn_last_error());
  exit(EXIT_FAILURE);
}

/* [tokens, one head, head size] */
static spanattn_tensor view(float (*data)[kHeadSize]) {
  return (spanattn_tensor){.data = data,
                           .dtype = SPANATTN_FLOAT32,
                           .rank = 3,
                           .shape = {kTokens, 1, kHeadSize},
                           .strides = {kHeadSize, kHeadSize, 1}};
}

int main(void) {
  static float q[kTokens][kHeadSize], k[kTokens][kHeadSize], v[kTokens][kHeadSize], out[kTokens][kHeadSize];
  for (int token = 0; token < kTokens; ++token) v[token][0] = (float)token;

  int32_t offsets[] = {0, 3, kTokens};
  const spanattn_tensor packing = {.data = offsets, .dtype = SPANATTN_INT32, .rank = 1, .shape = {3}, .strides = {1}};
  const spanattn_term causal = {.size = sizeof(causal), .kind = SPANATTN_BAND, .lower = INT64_MIN, .upper = 0};
  const spanattn_mask mask = {
      .size = sizeof(mask), .term_count = 1, .terms = &causal, .cu_seqlens_q = packing, .cu_seqlens_k = packing};
  spanattn_call call = {
      .size = sizeof(call), .q = view(q), .k = view(k), .v = view(v), .out = view(out), .mask = &mask};

  spanattn_dispatch dispatch = {.size = sizeof(dispatch)};
  check(spanattn_prepare(&call, &dispatch));
  call.plan = malloc(call.plan_bytes = dispatch.plan_bytes);
  call.workspace = malloc(call.workspace_bytes = dispatch.workspace_bytes);
  check(spanattn_plan(&call));
  check(spanattn_forward(&call));
  free(call.plan);
  free(call.workspace);

  printf("means:");
  for (int token = 0; token < kTokens; ++token) printf(" %.1f", out[token][0]);
  printf("\n");
  return EXIT_SUCCESS;
}
