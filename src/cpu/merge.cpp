#include "cpu/merge.hpp"

#include "cpu/threads.hpp"

namespace spanattn::cpu {
namespace {

constexpr int kWidth = 32;
constexpr int64_t kVectorsPerJob = 512;

template <class From, class To, bool kIsAligned>
void merge_rows(const Merging& merging, int64_t first) {
  for (int64_t index = first; index < lesser(first + kVectorsPerJob, merging.out.vectors()); ++index) {
    const MergedRow row(merging, index);
    for (int64_t column = 0; column < greater(merging.out.size, 1); column += kWidth) {
      row.write<From, To, kWidth, kIsAligned>(static_cast<int>(column));
    }
  }
}

}  // namespace

void merge_on_host(const Merging& merging, int threads) {
  with_merged_types(merging, [&]<class From, class To>(From, To) {
    const auto run = is_aligned(merging, kWidth) ? merge_rows<From, To, true> : merge_rows<From, To, false>;
    share_jobs({.threads = threads}, ceil_div(merging.out.vectors(), kVectorsPerJob), [&](Tickets& tickets) {
      while (const std::optional ticket = tickets.take()) run(merging, static_cast<int64_t>(*ticket) * kVectorsPerJob);
    });
  });
}

}  // namespace spanattn::cpu
