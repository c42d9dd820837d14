// A row of the kernel table: all that route() knows of a kernel. A row serves only what it lists.
#pragma once

#include <spanattn/spanattn.h>

#include "core/option_names.hpp"
#include "core/set.hpp"
#include "plan/region.hpp"

namespace spanattn {

// What a call can ask for that a kernel may lack, besides the options.
enum class Feature : uint8_t {
  kPattern,       // a mask that is more than sequences and a band
  kAdditiveMask,  // a dense mask of floats
  kLongExpression,
  kHugeOutput,
  kNoQueryHeads,
  kAddendGradient,         // of a bias or an additive mask
  kOrderedAddendGradient,  // its deterministic sum over the axes that the addend is shared over
  kPart,                   // a call that is a part of a larger problem
};
using Features = Set<Feature>;

// The options that change scores or weights whatever the mask holds.
inline constexpr OptionNames kScoreOptions{"bias", "softcap", "alibi_slopes", "sinks", "dropout_p"};

// Where keys come from. Only the code that loads K and V knows; plans and the arithmetic do not.
enum class KeySource : uint8_t {
  kContiguous,
  kPaged,
  kListed,  // by each query, in either of those
};

// How K and V are stored.
enum class KeyDtype : uint8_t { kAsQueries, kE4m3 };

enum class Pass : uint8_t {
  kForward,
  kBackward,
  kDecode,  // the forward pass of the sequences that have few queries
  // Of the sequences that have few queries and few keys.
  kShortForward,
  kShortBackward,
};

// What a kernel is tuned for. Every kernel is exact for all that it lists, and every head size can have one for kAny.
enum class Purpose : uint8_t {
  kAny,
  kSparse,       // a pattern of blocks or spans
  kEqualRows,    // long sequences whose neighbouring query tiles visit the same key tiles
  kLargeMemory,  // a device whose blocks can have kLargeMemoryKib of shared memory
};
// As at compute capability 8.0, 9.0 and 10.0. At 8.6, 8.9 and 12.x they can have 99.
inline constexpr int kLargeMemoryKib = 163;

// Of dQ's float32 sums; see cuda::QueryRows.
enum class DqLayout : uint8_t { kSlabs, kSixteens, kFours };

struct Kernel {
  const char* name = "";
  Set<spanattn_backend> backends;
  Pass pass = Pass::kForward;
  spanattn_precision precision = SPANATTN_FULL;
  bool has_fp8 = false;  // for P and V, so it needs DeviceInfo::has_fp8()
  Set<int> dtypes;
  int least_head_size = 1;
  int head_size_unit = 1;  // that head sizes are multiples of
  int head_size = 0;       // the largest, as is the next
  int value_size = 0;
  Features features;
  OptionNames options;
  Set<KeySource> key_sources;
  Set<KeyDtype> key_dtypes{KeyDtype::kAsQueries};
  bool takes_values_from_keys = false;  // so it serves only calls with Problem::values_are_in_keys()
  bool is_general = false;              // it has options, and so is slower than a lean kernel that serves the call too
  Purpose purpose = Purpose::kAny;
  plan::TileShape tile;

  // On a GPU.
  int shared_kib = 0;  // of a block, rounded up
  int threads = 0;
  int blocks = 1;              // of a cluster
  int residents = 1;           // blocks on a multiprocessor
  bool starts_early = false;   // and waits for the kernel before it by itself
  bool can_read_jobs = false;  // from a list

  // A tile's rows are any queries and heads that share their keys, so one kernel can also decode. See cuda::RowJob.
  bool has_mixed_rows = false;
  bool can_cut_evenly = false;  // when it decodes; see plan::EvenCut

  // For a GPU's backward pass.
  DqLayout dq_layout = DqLayout::kSlabs;
  int dq_marks = 0;                // of a job; see cuda::DqTurn
  bool can_cut = false;            // its last wave, as every forward kernel can
  bool can_sweep = false;          // see plan::WorkOrder::sweeping_tickets
  int least_sweeping_queries = 0;  // of a sequence, in the mean
  bool can_write_dq = false;       // in 16 bits, of a sequence whose keys are one tile
  bool has_side_passes = false;    // see cuda::SidePasses, which reads only DqLayout::kSlabs
};

}  // namespace spanattn
