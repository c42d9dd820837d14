/* A program of spanattn 0.1.0 that uses every function, struct and field of that release's header, which lies beside
 * it.
 *
 *   program RESULTS   compares each result with the file's
 *   program           prints them: results.txt is what this gave with the library of 0.1.0 (commit c8ac549)
 *
 * Later libraries must pass without a change to any of the three files.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "spanattn.h"

enum { kQueries = 6, kKeys = 8, kHeads = 2, kSize = 4 };
static const double kFloat32Tolerance = 2e-5;
static const double kBfloat16Tolerance = 2e-2;

static FILE* results;
static int failures;

#define REQUIRE(claim) require(claim, #claim, __LINE__)
#define CHECK(call) require((call) == SPANATTN_OK, #call " == SPANATTN_OK", __LINE__)

static void require(int holds, const char* claim, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s is false. The last error: %s\n", line, claim, spanattn_last_error());
  exit(EXIT_FAILURE);
}

/* A copy of structs with nothing readable after it, so that a library that takes them for larger ones crashes. */
#define FENCED(structs) fenced(&(structs), sizeof(structs))

static void* fenced(const void* structs, size_t bytes) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE), room = (bytes + page - 1) / page * page;
  char* memory = mmap(NULL, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(memory != MAP_FAILED && mprotect(memory + room, page, PROT_NONE) == 0);
  return memcpy(memory + room - bytes, structs, bytes);
}

/* Tensors */

#define LIST(...) (const int64_t[]){__VA_ARGS__}, (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))
#define ZEROS(dtype, ...) zeros(dtype, LIST(__VA_ARGS__))
#define RANDOM(...) randomized(ZEROS(SPANATTN_FLOAT32, __VA_ARGS__))
#define INTEGERS(dtype, ...) filled(ZEROS(dtype, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), LIST(__VA_ARGS__))

static int64_t count_of(spanattn_tensor tensor) { return tensor.shape[0] * tensor.strides[0]; }

static spanattn_tensor zeros(int32_t dtype, const int64_t* shape, int rank) {
  spanattn_tensor tensor = {.dtype = dtype, .rank = rank, .device = {.type = SPANATTN_HOST, .index = 0}};
  int64_t count = 1;
  for (int axis = rank - 1; axis >= 0; count *= shape[axis--]) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = count;
  }
  tensor.data = calloc((size_t)count, sizeof(double));
  return tensor;
}

static spanattn_tensor zeros_like(spanattn_tensor other) { return zeros(other.dtype, other.shape, other.rank); }

static double get(spanattn_tensor tensor, int64_t n) {
  float wide = 0;
  switch (tensor.dtype) {
    case SPANATTN_BOOL: return ((uint8_t*)tensor.data)[n];
    case SPANATTN_INT32: return ((int32_t*)tensor.data)[n];
    case SPANATTN_INT64: return (double)((int64_t*)tensor.data)[n];
    case SPANATTN_FLOAT64: return ((double*)tensor.data)[n];
    case SPANATTN_BFLOAT16: memcpy((char*)&wide + 2, (uint16_t*)tensor.data + n, 2); return wide;
    default: return ((float*)tensor.data)[n];
  }
}

static void set(spanattn_tensor tensor, int64_t n, float value) {
  switch (tensor.dtype) {
    case SPANATTN_BOOL: ((uint8_t*)tensor.data)[n] = value != 0; break;
    case SPANATTN_INT32: ((int32_t*)tensor.data)[n] = (int32_t)value; break;
    case SPANATTN_INT64: ((int64_t*)tensor.data)[n] = (int64_t)value; break;
    case SPANATTN_FLOAT64: ((double*)tensor.data)[n] = value; break;
    case SPANATTN_BFLOAT16: memcpy((uint16_t*)tensor.data + n, (char*)&value + 2, 2); break;
    default: ((float*)tensor.data)[n] = value;
  }
}

static spanattn_tensor filled(spanattn_tensor tensor, const int64_t* values, int count) {
  for (int n = 0; n < count; ++n) set(tensor, n, (float)values[n]);
  return tensor;
}

/* The numbers are exact in bfloat16. */
static spanattn_tensor randomized(spanattn_tensor tensor) {
  static uint32_t state = 1;
  for (int64_t n = 0; n < count_of(tensor); ++n) {
    state = state * 1664525U + 1013904223U;
    set(tensor, n, (float)(state >> 26) / 32 - 1);
  }
  return tensor;
}

static spanattn_tensor tokens_from(spanattn_tensor tensor, int64_t first, int64_t count) {
  tensor.data = (float*)tensor.data + first * tensor.strides[1];
  tensor.shape[1] = count;
  return tensor;
}

/* Results */

static void expect(const char* name, spanattn_tensor tensor) {
  if (results == NULL) {
    printf("%s", name);
    for (int64_t n = 0; n < count_of(tensor); ++n) printf(" %.6g", get(tensor, n));
    printf("\n");
    return;
  }
  const double tolerance = tensor.dtype == SPANATTN_BFLOAT16 ? kBfloat16Tolerance : kFloat32Tolerance;
  char recorded_name[64];
  REQUIRE(fscanf(results, "%63s", recorded_name) == 1 && strcmp(name, recorded_name) == 0);
  for (int64_t n = 0; n < count_of(tensor); ++n) {
    double recorded = 0;
    REQUIRE(fscanf(results, "%lf", &recorded) == 1);
    if (get(tensor, n) == recorded || fabs(get(tensor, n) - recorded) <= tolerance) continue;
    fprintf(stderr, "%s[%d] is %g, but was %g\n", name, (int)n, get(tensor, n), recorded);
    ++failures;
  }
}

/* Calls. Inputs are drawn one statement at a time, since C leaves the order of initializers open. */

static spanattn_call call_of(int32_t dtype, int64_t batch) {
  spanattn_call call = {.size = sizeof(call)};
  call.q = randomized(ZEROS(dtype, batch, kQueries, kHeads, kSize));
  call.k = randomized(ZEROS(dtype, batch, kKeys, 1, kSize));
  call.v = randomized(ZEROS(dtype, batch, kKeys, 1, kSize));
  call.out = zeros_like(call.q);
  call.lse = ZEROS(SPANATTN_FLOAT32, batch, kQueries, kHeads);
  return call;
}

static spanattn_gradients gradients_of(spanattn_call call) {
  return (spanattn_gradients){.size = sizeof(spanattn_gradients),
                              .dout = randomized(zeros_like(call.q)),
                              .dq = zeros_like(call.q),
                              .dk = zeros_like(call.k),
                              .dv = zeros_like(call.v)};
}

static void run(spanattn_call call, const spanattn_gradients* gradients) {
  call.gradients = gradients;
  const spanattn_dispatch empty = {.size = sizeof(empty)};
  spanattn_dispatch* dispatch = FENCED(empty);
  CHECK(spanattn_prepare(FENCED(call), dispatch));
  REQUIRE(dispatch->size == sizeof(empty) && dispatch->backend == SPANATTN_CPU && !dispatch->is_fallback);
  REQUIRE(dispatch->tile_queries > 0 && dispatch->tile_keys > 0);
  call.plan = malloc(call.plan_bytes = dispatch->plan_bytes);
  call.workspace = malloc(call.workspace_bytes = dispatch->workspace_bytes);
  CHECK(spanattn_plan(FENCED(call)));
  CHECK(gradients == NULL ? spanattn_forward(FENCED(call)) : spanattn_backward(FENCED(call)));
  free(call.plan);
  free(call.workspace);
}

static spanattn_term band(int64_t lower, int64_t upper, int64_t align) {
  return (spanattn_term){
      .size = sizeof(spanattn_term), .kind = SPANATTN_BAND, .lower = lower, .upper = upper, .align = align};
}

static spanattn_mask mask_of(spanattn_term term) {
  return (spanattn_mask){.size = sizeof(spanattn_mask), .term_count = 1, .terms = FENCED(term)};
}

static void every_term_and_option(void) {
  const spanattn_term terms[] = {
      {.size = sizeof(spanattn_term),
       .kind = SPANATTN_SPANS,
       .q_ranges = filled(ZEROS(SPANATTN_INT32, 2, 2), LIST(0, 3, 3, 6)),
       .k_ranges = filled(ZEROS(SPANATTN_INT64, 2, 2), LIST(0, 4, 0, 5)),
       .kinds = INTEGERS(SPANATTN_INT32, SPANATTN_SPAN_CAUSAL, SPANATTN_SPAN_INVERSE_CAUSAL)},
      {.size = sizeof(spanattn_term),
       .kind = SPANATTN_BLOCKS,
       .block_queries = 3,
       .block_keys = 4,
       .map = filled(ZEROS(SPANATTN_BOOL, kHeads, 2, 2), LIST(0, 0, 0, 1, 0, 1, 0, 0))},
      {.size = sizeof(spanattn_term), .kind = SPANATTN_OR},
      band(-5, 1, SPANATTN_BOTTOM_RIGHT),
      {.size = sizeof(spanattn_term), .kind = SPANATTN_AND},
      {.size = sizeof(spanattn_term), .kind = SPANATTN_DENSE, .map = RANDOM(kQueries, kKeys)},
      {.size = sizeof(spanattn_term), .kind = SPANATTN_AND}};
  const spanattn_mask mask = {.size = sizeof(mask),
                              .term_count = 7,
                              .terms = FENCED(terms),
                              .q_lens = INTEGERS(SPANATTN_INT32, 6, 4),
                              .k_lens = INTEGERS(SPANATTN_INT64, 7, 5)};
  CHECK(spanattn_check_mask(FENCED(mask), (spanattn_extent){2, kQueries, kKeys, kHeads}));

  spanattn_call call = call_of(SPANATTN_FLOAT32, 2);
  call.backend = SPANATTN_CPU;
  call.mask = FENCED(mask);
  call.lse_parts = ZEROS(SPANATTN_FLOAT32, 2, kQueries, kHeads, 2);
  call.bias = RANDOM(kHeads, 1, kKeys);
  call.alibi_slopes = RANDOM(kHeads);
  call.sinks = RANDOM(kHeads);
  call.has_scale = call.deterministic = call.spare_processors = 1;
  call.scale = 0.75;
  call.softcap = 1.5;
  call.threads = 2;
  call.stream = NULL;
  run(call, NULL);
  expect("masked.out", call.out);
  expect("masked.lse", call.lse);

  const spanattn_tensor dmask = zeros_like(terms[5].map);
  spanattn_gradients gradients = gradients_of(call);
  gradients.dlse = randomized(zeros_like(call.lse));
  gradients.dbias = zeros_like(call.bias);
  gradients.dsinks = zeros_like(call.sinks);
  gradients.dmasks = FENCED(dmask);
  gradients.dmask_count = 1;
  run(call, FENCED(gradients));
  expect("masked.dq", gradients.dq);
  expect("masked.dk", gradients.dk);
  expect("masked.dv", gradients.dv);
  expect("masked.dbias", gradients.dbias);
  expect("masked.dsinks", gradients.dsinks);
  expect("masked.dmask", dmask);
}

/* The offsets start past 0. */
static void packed_bfloat16_with_dropout(void) {
  spanattn_mask mask = mask_of(band(INT64_MIN, 0, SPANATTN_TOP_LEFT));
  mask.cu_seqlens_q = INTEGERS(SPANATTN_INT32, 1, 3, 6);
  mask.cu_seqlens_k = INTEGERS(SPANATTN_INT32, 2, 5, 7);
  spanattn_call call = call_of(SPANATTN_BFLOAT16, 1);
  call.mask = FENCED(mask);
  call.dropout_p = 0.25;
  call.dropout_seed = INTEGERS(SPANATTN_INT64, 12345);
  run(call, NULL);
  expect("packed.out", call.out);

  const spanattn_gradients gradients = gradients_of(call);
  run(call, FENCED(gradients));
  expect("packed.dq", gradients.dq);
  expect("packed.dk", gradients.dk);
  expect("packed.dv", gradients.dv);
}

static spanattn_call half_of_the_keys(spanattn_call call, int half) {
  const spanattn_part part = {.size = sizeof(part),
                              .first_query = 1,
                              .first_key = half * kKeys / 2,
                              .first_head = 1,
                              .total_queries = kQueries + 1,
                              .total_keys = kKeys,
                              .total_heads = kHeads + 1};
  call.part = FENCED(part);
  call.k = tokens_from(call.k, part.first_key, kKeys / 2);
  call.v = tokens_from(call.v, part.first_key, kKeys / 2);
  return call;
}

static void parts(void) {
  const spanattn_mask mask = mask_of(band(-3, INT64_MAX, SPANATTN_BOTTOM_RIGHT));
  spanattn_call call = call_of(SPANATTN_FLOAT32, 1);
  call.mask = FENCED(mask);
  for (int64_t n = 0; n < count_of(call.lse); ++n) set(call.lse, n, -INFINITY);
  spanattn_tensor outs[2], lses[2];
  for (int half = 0; half < 2; ++half) {
    spanattn_call part = half_of_the_keys(call, half);
    part.merges = 1;
    run(part, NULL);
    part.merges = 0;
    part.out = outs[half] = zeros_like(call.out);
    part.lse = lses[half] = zeros_like(call.lse);
    run(part, NULL);
  }
  expect("parts.out", call.out);
  expect("parts.lse", call.lse);

  const spanattn_merging merging = {.size = sizeof(merging),
                                    .count = 2,
                                    .outs = FENCED(outs),
                                    .lses = FENCED(lses),
                                    .out = zeros_like(call.out),
                                    .lse = zeros_like(call.lse),
                                    .threads = 1};
  CHECK(spanattn_merge(FENCED(merging)));
  expect("merge.out", merging.out);
  expect("merge.lse", merging.lse);

  const spanattn_gradients whole = gradients_of(call);
  for (int half = 0; half < 2; ++half) {
    spanattn_gradients gradients = whole;
    gradients.accumulate = 1;
    gradients.dk = tokens_from(whole.dk, half * kKeys / 2, kKeys / 2);
    gradients.dv = tokens_from(whole.dv, half * kKeys / 2, kKeys / 2);
    run(half_of_the_keys(call, half), FENCED(gradients));
  }
  expect("parts.dq", whole.dq);
  expect("parts.dk", whole.dk);
  expect("parts.dv", whole.dv);
}

static void pages(void) {
  spanattn_appending appending = {.size = sizeof(appending),
                                  .page_table = filled(ZEROS(SPANATTN_INT32, 2, 3), LIST(4, 0, 2, 1, 3, -1)),
                                  .first_slots = INTEGERS(SPANATTN_INT32, 1, 0),
                                  .cu_seqlens = INTEGERS(SPANATTN_INT32, 0, 2, 3),
                                  .cu_seqlens_q = INTEGERS(SPANATTN_INT32, 0, 1, 3),
                                  .lengths = INTEGERS(SPANATTN_INT32, 3, 2),
                                  .new_lengths = ZEROS(SPANATTN_INT32, 2),
                                  .positions = INTEGERS(SPANATTN_INT64, 1, 2),
                                  .rotated_q = ZEROS(SPANATTN_FLOAT32, 3, kHeads, kSize),
                                  .interleaved = 1,
                                  .queries_share_position = 1,
                                  .threads = 1};
  appending.k_cache = RANDOM(5, 2, 1, kSize);
  appending.v_cache = RANDOM(5, 2, 1, kSize);
  appending.k = RANDOM(3, 1, kSize);
  appending.v = RANDOM(3, 1, kSize);
  appending.q = RANDOM(3, kHeads, kSize);
  appending.rotary_cos = RANDOM(4, kSize / 2);
  appending.rotary_sin = RANDOM(4, kSize / 2);
  CHECK(spanattn_check_append(FENCED(appending)));
  CHECK(spanattn_append(FENCED(appending)));
  expect("append.k_cache", appending.k_cache);
  expect("append.v_cache", appending.v_cache);
  expect("append.new_lengths", appending.new_lengths);
  expect("append.rotated_q", appending.rotated_q);

  spanattn_mask mask = mask_of(band(INT64_MIN, 0, SPANATTN_BOTTOM_RIGHT));
  mask.k_lens = appending.new_lengths;
  spanattn_call call = call_of(SPANATTN_FLOAT32, 2);
  call.mask = FENCED(mask);
  call.k = appending.k_cache;
  call.v = appending.v_cache;
  call.page_table = appending.page_table;
  call.first_slots = appending.first_slots;
  CHECK(spanattn_check_pages(FENCED(call)));
  run(call, NULL);
  expect("paged.out", call.out);

  set(call.page_table, 2, 5);
  REQUIRE(spanattn_check_pages(FENCED(call)) == SPANATTN_BAD_VALUE);
  REQUIRE(spanattn_check_append(FENCED(appending)) == SPANATTN_BAD_VALUE);
}

static void counts(void) {
  enum { kBlocks = 12, kTokens = kBlocks * SPANATTN_NEIGHBORHOOD_BLOCK - 6, kFrames = 3 };
  const spanattn_tensor keep = ZEROS(SPANATTN_BOOL, kBlocks, kBlocks);
  CHECK(spanattn_neighborhood(kTokens, kFrames, NULL, 0, 1, keep.data));
  expect("neighborhood.original", keep);
  CHECK(spanattn_neighborhood(kTokens, kFrames, (const double[]){1, 0.25}, 2, 0.5, keep.data));
  expect("neighborhood.current", keep);

  const spanattn_mask video = mask_of((spanattn_term){.size = sizeof(spanattn_term),
                                                      .kind = SPANATTN_BLOCKS,
                                                      .block_queries = SPANATTN_NEIGHBORHOOD_BLOCK,
                                                      .block_keys = SPANATTN_NEIGHBORHOOD_BLOCK,
                                                      .tokens = kTokens,
                                                      .map = keep});
  spanattn_extent extent = {.batch = 1, .queries = kTokens, .keys = kTokens, .heads = kHeads};
  const spanattn_tile_counts none = {0};
  spanattn_tile_counts* tiles = FENCED(none);
  CHECK(spanattn_count_tiles(FENCED(video), extent, 128, 64, tiles));
  expect("tiles", INTEGERS(SPANATTN_INT64, tiles->full, tiles->partial, tiles->skipped));
  --extent.keys;
  REQUIRE(spanattn_check_mask(FENCED(video), extent) == SPANATTN_BAD_VALUE);

  const spanattn_mask causal = mask_of(band(INT64_MIN, 0, SPANATTN_BOTTOM_RIGHT));
  const spanattn_part part = {sizeof(part), 4, 2, 0, 20, 20, kHeads};
  const spanattn_tensor cells = ZEROS(SPANATTN_FLOAT64, 4), seen = ZEROS(SPANATTN_BOOL, 8);
  extent = (spanattn_extent){.batch = 1, .queries = 8, .keys = 16, .heads = kHeads};
  CHECK(spanattn_count_cells(FENCED(causal), extent, FENCED(part), 2, cells.data, seen.data));
  expect("cells", cells);
  expect("seen", seen);

  const spanattn_tensor owners = ZEROS(SPANATTN_INT32, 4);
  CHECK(spanattn_deal(cells.data, 4, 2, owners.data));
  expect("owners", owners);
}

static void questions_and_refusals(void) {
  const char* level = NULL;
  CHECK(spanattn_cpu_level(&level));
  REQUIRE(strlen(level) > 0 && strchr(spanattn_version(), '.') != NULL);
  const spanattn_device host = {SPANATTN_HOST, 0};
  CHECK(spanattn_check_backend(SPANATTN_CPU, host));
  REQUIRE(spanattn_check_backend(SPANATTN_SM90, host) == SPANATTN_UNSUPPORTED);

  spanattn_call call = call_of(SPANATTN_FLOAT32, 1);
  const spanattn_dispatch empty = {.size = sizeof(empty)};
  spanattn_dispatch* dispatch = FENCED(empty);
  call.backend = SPANATTN_PORTABLE;
  CHECK(spanattn_prepare(FENCED(call), dispatch));
  REQUIRE(dispatch->backend == SPANATTN_PORTABLE && memchr(dispatch->reason, 0, sizeof(dispatch->reason)) != NULL);
  REQUIRE(spanattn_forward(FENCED(call)) == SPANATTN_UNSUPPORTED);
  call.k.dtype = SPANATTN_FLOAT16;
  REQUIRE(spanattn_prepare(FENCED(call), dispatch) == SPANATTN_BAD_TYPE);
  REQUIRE(strstr(spanattn_last_error(), "float16") != NULL);
}

int main(int count, char** arguments) {
  if (count > 1) REQUIRE((results = fopen(arguments[1], "r")) != NULL);
  every_term_and_option();
  packed_bfloat16_with_dropout();
  parts();
  pages();
  counts();
  questions_and_refusals();
  return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
