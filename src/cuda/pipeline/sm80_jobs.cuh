// A block's job in shared memory, with the next of its tiles. The first warp keeps both, so that the others spend no
// registers on walking the plan.
#pragma once

#include "cuda/pipeline/tickets.cuh"
#include "cuda/tile/mma_tiles.cuh"

namespace spanattn::sm80 {

// The ring holds a word of tiles after those still in use. A power of two is cheaper, where there is room.
template <int kTileColumns, int kRing = 2 * plan::kTilesPerWord, bool kIsForward = false>
class Job {
 public:
  struct alignas(8) Tile {
    int first_key;
    uint8_t empty_columns;  // before that key
    uint8_t tests;
    uint16_t strip;

    // Of its visit, what the options need.
    SPANATTN_DEVICE plan::TileVisit place() const {
      return {.tests = tests, .columns = {empty_columns}, .first_key = first_key};
    }
  };

  // These two are by the whole block, and the second is a barrier.
  SPANATTN_DEVICE void init(const cuda::Schedule& schedule) {
    if (threadIdx.x != 0) return;
    tickets_ = cuda::count_tickets(schedule);
    if constexpr (kIsForward) {
      cut_ = schedule.last_wave.cut(tickets_);
      tickets_ = cut_.tickets;
    }
    ticket_ = cuda::first_ticket(schedule, tickets_);
    member_ = -1;
  }

  // A backward ticket gives a job for each of its heads. One thread calls `note(item)`, to work out what all need at
  // each step.
  template <class Note>
  SPANATTN_DEVICE bool take_next(const cuda::Schedule& schedule, const Note& note) {
    __syncthreads();
    if (threadIdx.x == 0) {
      if (++member_ == (kIsForward ? 1 : schedule.order.heads_per_ticket)) {
        ticket_ = cuda::next_ticket(schedule, ticket_);
        member_ = 0;
      }
      item_ = ticket_ < tickets_ ? item_of(schedule) : plan::WorkItem{};
      note(item_);
      cursor_ = {};
    }
    __syncwarp();
    look_ahead(0);
    __syncthreads();
    return ticket_ < tickets_;
  }

  // After the next barrier, the two tiles that follow this one can be read too.
  SPANATTN_DEVICE void look_ahead(int tile) {
    if (threadIdx.x >= cuda::kWarpSize) return;
#pragma unroll 1
    while (has_to_list(tile)) list_word();
  }

  // If not, this warp may leave look_ahead() out.
  SPANATTN_DEVICE bool has_to_look_ahead(int tile) const { return threadIdx.x < cuda::kWarpSize && has_to_list(tile); }

  SPANATTN_DEVICE const plan::WorkItem& item() const { return item_; }
  SPANATTN_DEVICE int member() const { return member_; }
  SPANATTN_DEVICE Tile tile(int n) const { return tiles_[stage(n)]; }

  SPANATTN_DEVICE plan::TileVisit visit(Tile tile) const {
    const plan::SpanList spans = item_.strips == nullptr ? plan::SpanList{} : item_.strips[tile.strip].spans;
    return plan::visit_of(item_, item_.region.queries, kTileColumns, tile.first_key, tile.tests, spans);
  }

  SPANATTN_DEVICE TileRows own_rows(const TokenTensor& tensor, int head) const {
    return {tensor,
            tensor.offset(item_.sequence.batch, 0, head),
            item_.region.queries.begin,
            {0, item_.region.queries.size()}};
  }
  SPANATTN_DEVICE static TileRows rows_of(Tile tile, const TokenTensor& tensor, int64_t head_offset) {
    return {tensor, head_offset, tile.first_key - tile.empty_columns, {tile.empty_columns, kTileColumns}};
  }

 private:
  static_assert(kRing >= plan::kTilesPerWord + 2);
  SPANATTN_DEVICE static uint32_t stage(int n) { return static_cast<uint32_t>(n) % kRing; }

  struct Cursor {
    int listed;
    int strip;
    int word;
  };

  SPANATTN_DEVICE plan::WorkItem item_of(const cuda::Schedule& schedule) const {
    if constexpr (kIsForward) return plan::LastWave::item(schedule.order, schedule.plan, cut_, ticket_);
    return schedule.order.item(schedule.plan, ticket_, member_);
  }

  SPANATTN_DEVICE bool has_to_list(int tile) const { return cursor_.listed < lesser(tile + 3, item_.tile_count); }

  // A lane for each of a word's tiles.
  SPANATTN_DEVICE void list_word() {
    const Cursor at = cursor_;
    const plan::Strip strip = plan::strip_of(item_, at.strip, item_.tiles);
    const int word = greater(at.word, strip.words.begin);
    const uint32_t bits = word < strip.words.end ? strip.visit & plan::bits_in_word(item_.tiles, word) : 0;
    const int bit = ptx::lane_afresh();
    if ((bits >> bit & 1) != 0) {
      const uint32_t cut = ~plan::bits_in_word(plan::open_tiles(item_, item_.region.queries, kTileColumns), word);
      const int first_key = item_.region.keys.begin + (word * plan::kTilesPerWord + bit) * kTileColumns;
      tiles_[stage(at.listed + __popc(bits & low_bits(bit)))] = {
          first_key, static_cast<uint8_t>(kTileColumns - lesser(kTileColumns, item_.region.keys.end - first_key)),
          static_cast<uint8_t>(plan::tests_of(cut, strip.partial, bit)), static_cast<uint16_t>(at.strip)};
    }
    __syncwarp();
    const bool ends_strip = word + 1 >= strip.words.end;
    if (bit == 0) cursor_ = {at.listed + __popc(bits), at.strip + (ends_strip ? 1 : 0), ends_strip ? 0 : word + 1};
    __syncwarp();
  }

  plan::WorkItem item_;
  Tile tiles_[kRing];
  Cursor cursor_;
  plan::LastWave::Cut cut_;
  int tickets_;
  int ticket_;
  int member_;
};

}  // namespace spanattn::sm80
