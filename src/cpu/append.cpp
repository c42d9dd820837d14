#include "cpu/append.hpp"

#include "cpu/threads.hpp"

namespace spanattn::cpu {
namespace {

constexpr int64_t kRowsPerJob = 512;

template <class Number, int kWidth>
void append_rows(const Appending& appending, int64_t first) {
  for (int64_t index = first; index < lesser(first + kRowsPerJob, appending.rows()); ++index) {
    const AppendedRow row(appending, index);
    for (int piece = 0; piece < row.pieces(kWidth); ++piece) row.write<Number, kWidth>(piece);
  }
}

}  // namespace

void append_on_host(const Appending& appending, int threads) {
  with_appended_type(appending, [&]<class Number>(Number) {
    const auto run = is_aligned(appending) ? append_rows<Number, kAppendedWidth> : append_rows<Number, 1>;
    share_jobs({.threads = threads}, ceil_div(appending.rows(), kRowsPerJob), [&](Tickets& tickets) {
      while (const std::optional ticket = tickets.take()) run(appending, static_cast<int64_t>(*ticket) * kRowsPerJob);
    });
  });
  const bool has_bad_offsets = appending.audit_offsets(0, 1);
  for (int sequence = 0; sequence < appending.sequences; ++sequence) appending.finish(sequence, has_bad_offsets);
}

}  // namespace spanattn::cpu
