/* spanattn: exact attention for any mask. The stable C ABI.
 *
 * Zero a struct, set its `size` to its sizeof, and fill in what you need: zero is every field's default. Structs that
 * have a `size` may grow at their end. The library allocates no GPU memory, never waits for a GPU, and may be
 * called from any thread.
 *
 * A bad length, offset, span, page, slot or position on the host is refused before anything is written. One on a GPU
 * makes the rows that it affects NaN, and a later call on that GPU returns SPANATTN_EARLIER_FAULT.
 */
#ifndef SPANATTN_SPANATTN_H
#define SPANATTN_SPANATTN_H

/* NOLINTBEGIN(modernize-*,performance-enum-size,readability-identifier-naming): this header is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SPANATTN_API __attribute__((visibility("default")))

typedef enum spanattn_status {
  SPANATTN_OK = 0,
  SPANATTN_BAD_VALUE = 1,
  SPANATTN_BAD_TYPE = 2,
  SPANATTN_UNSUPPORTED = 3, /* the call is valid, but the back end cannot serve it */
  SPANATTN_FAILED = 4,      /* the CUDA runtime or the host's allocator failed */
  SPANATTN_EARLIER_FAULT =
      5 /* an earlier call met a bad value on this GPU; this one did nothing, and may be repeated */
} spanattn_status;

typedef enum spanattn_dtype {
  SPANATTN_ABSENT = 0, /* the tensor is not given */
  SPANATTN_BFLOAT16 = 1,
  SPANATTN_FLOAT16 = 2,
  SPANATTN_FLOAT32 = 3,
  SPANATTN_FLOAT64 = 4,
  SPANATTN_INT32 = 5,
  SPANATTN_INT64 = 6,
  SPANATTN_BOOL = 7, /* one byte */
  SPANATTN_INT8 = 8,
  SPANATTN_FLOAT8_E4M3FN = 9 /* for k and v, in the forward pass */
} spanattn_dtype;

typedef enum spanattn_device_type {
  SPANATTN_HOST = 0,
  SPANATTN_CUDA = 1,
  SPANATTN_OTHER_DEVICE = 2 /* validated, never read */
} spanattn_device_type;

typedef enum spanattn_backend {
  SPANATTN_AUTO = 0,
  SPANATTN_SM90 = 1,
  SPANATTN_PORTABLE = 2, /* PyTorch operations: spanattn_prepare can choose it, only the Python package runs it */
  SPANATTN_CPU = 3,
  SPANATTN_SM80 = 4,
  SPANATTN_TRITON = 5 /* only the Python package runs it; see spanattn_call.allowed_backends */
} spanattn_backend;

typedef enum spanattn_precision {
  SPANATTN_FULL = 0,
  SPANATTN_8BIT = 1 /* allows approximate 8-bit products, in the forward pass only */
} spanattn_precision;

/* What k and v hold. All but the first are for the forward pass. */
typedef enum spanattn_cache_layout {
  SPANATTN_PLAIN = 0,
  SPANATTN_SPLIT = 1, /* a key is its vector in v, followed by that in k */
  /* For a bfloat16 q of head size 576 or 512. k is FLOAT8_E4M3FN with one head of 656 or 584 bytes, and v is a view of
   * its first bytes, as many as out has channels. */
  SPANATTN_FLASH_MLA = 2
} spanattn_cache_layout;

typedef struct spanattn_device {
  int32_t type; /* spanattn_device_type */
  int32_t index;
} spanattn_device;

/* A view of the caller's memory. Strides count elements. */
typedef struct spanattn_tensor {
  void* data;
  int32_t dtype; /* spanattn_dtype */
  int32_t rank;
  spanattn_device device;
  int64_t shape[4];
  int64_t strides[4];
} spanattn_tensor;

typedef enum spanattn_term_kind {
  SPANATTN_BAND = 0,
  SPANATTN_SPANS = 1,
  SPANATTN_BLOCKS = 2,
  SPANATTN_DENSE = 3,
  SPANATTN_AND = 4,
  SPANATTN_OR = 5,
  SPANATTN_INDICES = 8, /* at most one, and beside it only BAND and AND */
  SPANATTN_DOCUMENTS = 9,
  SPANATTN_BITS = 10
} spanattn_term_kind;

/* The sides, in tokens, of a BITS term's regions and squares. */
#define SPANATTN_BITS_REGION 4096
#define SPANATTN_BITS_SQUARE 128

typedef enum spanattn_align { SPANATTN_BOTTOM_RIGHT = 0, SPANATTN_TOP_LEFT = 1 } spanattn_align;

/* Bits of a span's kind; 0 keeps the whole rectangle. */
typedef enum spanattn_span_kind {
  SPANATTN_SPAN_CAUSAL = 1,        /* j - k_end <= i - q_end */
  SPANATTN_SPAN_INVERSE_CAUSAL = 2 /* j - k_begin >= i - q_begin */
} spanattn_span_kind;

/* One step of a mask's postfix expression. Each kind reads only its own fields. */
typedef struct spanattn_term {
  uint32_t size;
  int32_t kind; /* spanattn_term_kind */
  /* BAND keeps lower <= j - i - shift <= upper inside each sequence. The shift is its keys less its queries for
   * BOTTOM_RIGHT and 0 for TOP_LEFT. INT64_MIN and INT64_MAX leave a side open. */
  int64_t lower;
  int64_t upper;
  int64_t align; /* spanattn_align */
  /* BLOCKS: a block's extent. */
  int64_t block_queries;
  int64_t block_keys;
  int64_t tokens; /* BLOCKS and SPANS: unless 0, the number of queries and of keys that the term was made for */
  /* BLOCKS: bool [(batch), (heads), query blocks, key blocks].
   * DENSE: bool or additive, broadcast to [batch, heads, queries, keys].
   * INDICES: int32 or int64 [(batch), queries, key heads or 1, n], each query's keys. Negative entries are unused, and
   * a repeated key counts each time.
   * DOCUMENTS: int32 or int64 [(batch), tokens]. Equal neighbours are one document, whose tokens see each other.
   * BITS: int32 [(batch), (heads), query regions, key regions], an entry for each region. */
  spanattn_tensor map;
  /* SPANS: half-open ranges of the token axis, [n, 2] each, and optional kinds, [n]. int32 or int64. */
  spanattn_tensor q_ranges;
  spanattn_tensor k_ranges;
  spanattn_tensor kinds;
  int64_t skips_excess; /* INDICES: an entry past the last key is unused too, and no bad value */
  /* BITS: contiguous int32 [n, 1024]. An entry is the index of a record, or -1 to show all cells; any other hides them.
   * A region's record has an entry for each of its 32 x 32 squares, row by row. A square's has its cells twice: query i
   * sees key j if bit j % 32 of word 128 * (j / 32) + i is set, and so is bit i % 32 of word 512 + 128 * (i / 32) + j.
   */
  spanattn_tensor records;
} spanattn_term;

/* A cell is visible if its query and key lie in the same sequence and the expression keeps it. With no tensors, each
 * batch row is one sequence. */
typedef struct spanattn_mask {
  uint32_t size;
  int32_t term_count;
  const spanattn_term* terms;
  /* Packed sequences in a batch of one: [sequences + 1] each, int32 or int64. Give both or neither. */
  spanattn_tensor cu_seqlens_q;
  spanattn_tensor cu_seqlens_k;
  /* Padded batch rows: [batch], int32 or int64. Give either, both or neither, but not with cu_seqlens. */
  spanattn_tensor q_lens;
  spanattn_tensor k_lens;
  int32_t starts_at_zero; /* a first offset other than 0 is a bad value; otherwise the tokens before it are padding */
  int32_t is_validated;   /* these values passed spanattn_check_mask, so calls need not check them again */
} spanattn_mask;

/* Each has the shape of the tensor that it is the gradient of, and unless said otherwise its dtype. */
typedef struct spanattn_gradients {
  uint32_t size;
  spanattn_tensor dout;
  spanattn_tensor dlse; /* optional */
  spanattn_tensor dq;   /* these three may also be float32 */
  spanattn_tensor dk;
  spanattn_tensor dv;
  /* Optional, float32 and contiguous. `dmasks` has none, or one for each DENSE term in order; any may be absent. */
  spanattn_tensor dbias;
  spanattn_tensor dsinks;
  const spanattn_tensor* dmasks;
  int32_t dmask_count;
  int32_t accumulate; /* adds to the gradients, which must then all be float32 */
} spanattn_gradients;

/* Where a call's queries, keys and query heads lie in a larger problem, whose sequences, bands, spans, block maps,
 * ALiBi distances and dropout then hold. Dense masks, bias, alibi_slopes and sinks still have the call's own shapes. */
typedef struct spanattn_part {
  uint32_t size;
  int64_t first_query;
  int64_t first_key;
  int64_t first_head;
  int64_t total_queries;
  int64_t total_keys;
  int64_t total_heads;
} spanattn_part;

typedef struct spanattn_call {
  uint32_t size;
  int32_t backend;     /* spanattn_backend */
  spanattn_tensor q;   /* [(batch), queries, heads, head size] */
  spanattn_tensor k;   /* [(batch), keys, key heads, head size] */
  spanattn_tensor v;   /* [(batch), keys, key heads, value size] */
  spanattn_tensor out; /* [(batch), queries, heads, value size], in q's dtype or float32 */
  spanattn_tensor lse; /* optional: [(batch), queries, heads], float32, natural log */
  /* Optional, with lse: [(batch), queries, heads, 2], float32. The forward pass writes lse here in two parts whose
   * meaning is the back end's own. Without them, gradients lose accuracy once lse exceeds a few thousand. */
  spanattn_tensor lse_parts;
  spanattn_tensor bias;
  spanattn_tensor alibi_slopes;
  spanattn_tensor sinks;
  const spanattn_mask* mask; /* optional; its tensors lie on q's device */
  /* Makes this a call of the backward pass, which reads out, and lse or else lse_parts. Those may be merged
   * over more keys than the call has. */
  const spanattn_gradients* gradients;
  double scale; /* read if has_scale; otherwise 1 / sqrt(head size) */
  double softcap;
  double dropout_p;
  int32_t has_scale;
  int32_t deterministic;
  void* stream; /* a cudaStream_t of q's device */
  /* Memory of q's device, aligned to 256 bytes (16 on the host), of the sizes that spanattn_prepare gives. */
  void* plan;
  size_t plan_bytes;
  void* workspace;
  size_t workspace_bytes;
  spanattn_tensor dropout_seed; /* int64 [1] on q's device, the same in both passes; needed to run if dropout_p > 0 */
  int64_t threads;              /* for tensors on the host; 0 is OpenMP's default */
  const spanattn_part* part;    /* optional */
  /* Forward only: out and lse, both float32, hold a result over other keys, and this call's is merged into them. A row
   * whose lse is -inf holds none, whatever is in its out; a row that sees no key here is left as it is. Not with
   * lse_parts or sinks. */
  int32_t merges;
  int32_t spare_processors; /* multiprocessors of a GPU to leave to other streams; one cluster of blocks always runs */
  /* With either, k and v are a cache, [pages, page size, key heads, size], and key j of sequence s lies in slot
   * first_slots[s] + j of its row of pages. The mask gives the lengths. Its key axis, and that of bias, is a sequence's
   * capacity, columns x page size; or for packed sequences that of all of them. int32 or int64, on q's device. Forward
   * only, and not with part. Entries past a sequence's keys may hold anything, as may those before the first key that a
   * band over the whole mask shows. */
  spanattn_tensor page_table;  /* [sequences, columns]; without it, sequence s has page s alone */
  spanattn_tensor first_slots; /* [sequences]; needs the mask's k_lens or cu_seqlens_k */
  /* Optional: what the forward pass rounded away, which it writes (or merges) and the backward pass reads. Without the
   * first two, dq and dk of 16-bit inputs lose accuracy where one key has most of a row's weight. They change no bit of
   * out or lse. The third does for merged results what lse_parts does for others. */
  spanattn_tensor out_residual;  /* int8, for a 16-bit out, with its shape: 256ths of its last place, away from zero */
  spanattn_tensor weight_excess; /* float32, with lse's shape: the sum of a row's rounded weights, less 1 */
  spanattn_tensor lse_residual;  /* float32, with lse's shape: the true lse, less the one stored */
  /* spanattn_precision. Eight bits are used where a kernel has them and, unless `backend` is given, would be faster. */
  int64_t precision;
  /* Optional, with SPANATTN_8BIT, and aligned as the workspace: K and V as spanattn_quantise writes them. They serve
   * any queries under the same sequences and part of the keys. spanattn_forward then reads only the shapes of k and v.
   */
  void* quantised;
  size_t quantised_bytes;
  /* Optional, for FLOAT8_E4M3FN: what the stored values are multiplied by. They broadcast to [sequences, key heads]. */
  spanattn_tensor k_scale;
  spanattn_tensor v_scale;
  int64_t cache_layout; /* spanattn_cache_layout */
  /* Optional, float32 with lse's shape. The forward pass raises each element to its row's highest score. */
  spanattn_tensor max_scores;
  /* Bit n lets SPANATTN_AUTO choose the spanattn_backend n. 0 allows all but SPANATTN_TRITON. */
  int64_t allowed_backends;
} spanattn_call;

/* New tokens for a cache. Token t of sequence s becomes its key lengths[s] + t, which lies where spanattn_call says.
 * On a GPU a token without a slot or page is not written, and one without a rotary position turns into NaN. Integers
 * are int32 or int64. */
typedef struct spanattn_appending {
  uint32_t size;
  spanattn_tensor k_cache; /* [pages, page size, key heads, head size] */
  spanattn_tensor v_cache; /* [pages, page size, key heads, value size] */
  spanattn_tensor page_table;
  spanattn_tensor first_slots;
  spanattn_tensor k;           /* [(batch), tokens, key heads, head size], in the caches' dtype unless that is 8-bit */
  spanattn_tensor v;           /* [(batch), tokens, key heads, value size] */
  spanattn_tensor cu_seqlens;  /* optional, for a batch of one: [sequences + 1]; otherwise each row is a sequence */
  spanattn_tensor lengths;     /* [sequences]: the keys that each has so far */
  spanattn_tensor new_lengths; /* optional: [sequences], written with lengths plus new tokens; not `lengths` itself */
  /* Optional rotary embedding: [positions, pairs] each, of one floating dtype. It turns the first 2 x pairs elements of
   * each head of token t by row positions[s] + t. */
  spanattn_tensor rotary_cos;
  spanattn_tensor rotary_sin;
  spanattn_tensor positions; /* optional: [sequences]; by default `lengths` */
  /* Optional, with the rotary embedding: queries to turn likewise. One outside every sequence is copied. */
  spanattn_tensor q;              /* [(batch), queries, heads, head size] */
  spanattn_tensor rotated_q;      /* q's shape and dtype; may be q itself */
  spanattn_tensor cu_seqlens_q;   /* optional: as cu_seqlens, for q */
  int32_t interleaved;            /* pair m is elements 2m and 2m + 1; otherwise m and m + pairs */
  int32_t queries_share_position; /* all of a sequence's queries turn by row positions[s] */
  void* stream;
  int64_t threads;
  /* Optional, as in spanattn_call. A token is divided by its scale, and clamped to the largest finite e4m3. */
  spanattn_tensor k_scale;
  spanattn_tensor v_scale;
} spanattn_appending;

#define SPANATTN_MOST_MERGED 40

/* Results over disjoint keys, and where their merged result goes, which must overlap none of them. */
typedef struct spanattn_merging {
  uint32_t size;
  int32_t count;               /* from 1 to SPANATTN_MOST_MERGED */
  const spanattn_tensor* outs; /* [(batch), queries, heads, value size] each, of one dtype */
  const spanattn_tensor* lses; /* [(batch), queries, heads] each, float32; where one is -inf its out is not read */
  spanattn_tensor out;         /* bfloat16, float16 or float32, as are the outs */
  spanattn_tensor lse;
  void* stream;
  int64_t threads;
  spanattn_tensor out_residual; /* optional: as in spanattn_call */
} spanattn_merging;

/* For each block of queries of each head, the key blocks whose mean has the highest products with its own mean. NaN is
 * the highest, and of equal ones the earlier wins. */
typedef struct spanattn_block_choice {
  uint32_t size;
  spanattn_tensor q; /* as in spanattn_call: bfloat16, float16 or float32 */
  spanattn_tensor k;
  int64_t block_queries;
  int64_t block_keys;
  double share;    /* of the key blocks, above 0 and at most 1; their number is rounded down, but not to 0 */
  uint8_t* keep;   /* on q's device, contiguous: [batch, heads, query blocks, key blocks], for a BLOCKS term's map */
  void* workspace; /* on q's device, aligned to 16 bytes */
  size_t workspace_bytes;
  void* stream;
  int64_t threads;
} spanattn_block_choice;

typedef struct spanattn_dispatch {
  uint32_t size;
  int32_t backend; /* spanattn_backend, never AUTO */
  /* A plan serves every call that has the same pass, mask, part, batch, queries, keys and tile shape. */
  int32_t tile_queries;
  int32_t tile_keys;
  size_t plan_bytes; /* 0: the mask needs no plan */
  size_t workspace_bytes;
  int32_t is_fallback;    /* the device should have a fast back end, but none can serve this call */
  char reason[252];       /* why this back end */
  int64_t precision;      /* spanattn_precision: that of the kernel which runs */
  size_t quantised_bytes; /* for call.quantised; 0 unless the kernel takes both K and V in 8 bits */
} spanattn_dispatch;

typedef struct spanattn_extent {
  int64_t batch;
  int64_t queries;
  int64_t keys;
  int64_t heads;
} spanattn_extent;

/* Summed over batch rows and heads. */
typedef struct spanattn_tile_counts {
  int64_t full;
  int64_t partial;
  int64_t skipped;
} spanattn_tile_counts;

/* A term's cells are those of another, of this kind, that also lie in this band, aligned to the top left. */
typedef struct spanattn_fit {
  int64_t kind; /* BAND if the band says everything, or else DOCUMENTS, or else BITS for the term itself */
  int64_t lower;
  int64_t upper;
  int32_t* ids; /* given by the caller: room on the host for the DOCUMENTS term's map, [batch, queries] */
} spanattn_fit;

SPANATTN_API const char* spanattn_version(void);

/* The message of this thread's last status other than SPANATTN_OK. */
SPANATTN_API const char* spanattn_last_error(void);

/* SPANATTN_OK if the back end can run on the device; otherwise spanattn_last_error says why not. */
SPANATTN_API spanattn_status spanattn_check_backend(int32_t backend, spanattn_device device);

/* The instruction-set level that the CPU back end runs at, as "avx2". Fails if SPANATTN_CPU_LEVEL, in the environment,
 * names one that this processor lacks. */
SPANATTN_API spanattn_status spanattn_cpu_level(const char** name);

/* Validates a call and chooses its back end. Reads no tensor's memory. If `out` has rank 0, the sizes hold for a
 * contiguous one, aligned to 16 bytes, of out.dtype or else q's. */
SPANATTN_API spanattn_status spanattn_prepare(const spanattn_call* call, spanattn_dispatch* dispatch);

/* Writes the plan of the call's mask into call->plan, on call->stream. Lengths and spans are clamped to the tensors. */
SPANATTN_API spanattn_status spanattn_plan(const spanattn_call* call);

/* Writes call->quantised, on call->stream. It needs the call's plan and workspace, and of q only the shape. */
SPANATTN_API spanattn_status spanattn_quantise(const spanattn_call* call);

/* Writes every element of out and lse, or merges into them, on call->stream. */
SPANATTN_API spanattn_status spanattn_forward(const spanattn_call* call);

/* Writes every element of the gradients, on call->stream. */
SPANATTN_API spanattn_status spanattn_backward(const spanattn_call* call);

/* Writes every element of out and lse, on merging->stream. A row without keys in any result gets 0 and -inf. */
SPANATTN_API spanattn_status spanattn_merge(const spanattn_merging* merging);

/* Writes the tokens into the caches, and every element of rotated_q and new_lengths, on appending->stream. */
SPANATTN_API spanattn_status spanattn_append(const spanattn_appending* appending);

/* The first validates a choice and gives the size of its workspace. The second writes `keep`, on choice->stream. */
SPANATTN_API spanattn_status spanattn_prepare_top_blocks(const spanattn_block_choice* choice, size_t* workspace_bytes);
SPANATTN_API spanattn_status spanattn_top_blocks(const spanattn_block_choice* choice);

/* SPANATTN_EARLIER_FAULT, once, if a call on this device has met a bad value by now. It does not wait, so synchronize
 * with the streams in question first. spanattn_forward, _backward, _merge and _append begin with the same test. */
SPANATTN_API spanattn_status spanattn_check_device(spanattn_device device);

/* These two validate the values of lengths, pages, slots and positions, as far as their tensors lie on the host, which
 * here they may whatever the device of the others. */
SPANATTN_API spanattn_status spanattn_check_pages(const spanattn_call* call);
SPANATTN_API spanattn_status spanattn_check_append(const spanattn_appending* appending);

/* Validates a mask's shapes, and the values of those of its tensors that lie on the host. */
SPANATTN_API spanattn_status spanattn_check_mask(const spanattn_mask* mask, spanattn_extent extent);

/* Plans a mask whose tensors lie on the host, and counts its tiles. */
SPANATTN_API spanattn_status spanattn_count_tiles(const spanattn_mask* mask, spanattn_extent extent,
                                                  int32_t tile_queries, int32_t tile_keys,
                                                  spanattn_tile_counts* counts);

/* Plans a mask whose tensors lie on the host, or a part of it. For each `unit` queries it writes their visible cells,
 * over all batch rows and heads, and for each `unit` keys whether any query sees one. Both are exact for sequences and
 * for bands that apply to the whole mask; other terms are taken to show all of each tile that they touch. */
SPANATTN_API spanattn_status spanattn_count_cells(const spanattn_mask* mask, spanattn_extent extent,
                                                  const spanattn_part* part, int32_t unit, double* query_cells,
                                                  uint8_t* seen_keys);

/* Finds a plainer form of a BITS term that lies on the host. The extent has its map's batch rows and heads. */
SPANATTN_API spanattn_status spanattn_fit_bits(const spanattn_term* bits, spanattn_extent extent, spanattn_fit* fit);

/* Writes the rank that owns each of `count` units. Ranks get equally many, to within one, and nearly equal costs, in
 * at most 2 * ranks - 1 stretches. */
SPANATTN_API spanattn_status spanattn_deal(const double* costs, int32_t count, int32_t ranks, int32_t* owners);

#define SPANATTN_NEIGHBORHOOD_BLOCK 128

/* Writes LightX2V's video mask into `keep`: n x n bytes on the host, n = ceil(tokens / SPANATTN_NEIGHBORHOOD_BLOCK).
 * A null `coefficient` selects the original rule; min_width must then be 1. */
SPANATTN_API spanattn_status spanattn_neighborhood(int64_t tokens, int64_t frames, const double* coefficient,
                                                   int64_t coefficient_count, double min_width, uint8_t* keep);

#define SPANATTN_NEIGHBORHOOD_RUNS(frames) ((frames) + (frames) / SPANATTN_NEIGHBORHOOD_BLOCK + 8)

/* The same cells as spans, for a video whose map would be too large. `ranges` is [n x SPANATTN_NEIGHBORHOOD_RUNS, 4] on
 * the host: each span's q_ranges, then its k_ranges. More than 2^27 are refused. A null `ranges` only validates. */
SPANATTN_API spanattn_status spanattn_neighborhood_spans(int64_t tokens, int64_t frames, const double* coefficient,
                                                         int64_t coefficient_count, double min_width, int32_t* ranges);

/* Writes radial attention's video mask into `keep`, as spanattn_neighborhood does. A map of more than 2^31 bytes is
 * refused. A null `keep` only validates. */
SPANATTN_API spanattn_status spanattn_radial(int64_t tokens, int64_t frames, uint8_t* keep);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size,readability-identifier-naming) */

#endif
