// The work of sequences with few queries. Their keys, laid end to end, are dealt out in equal shares, and a tile's rows
// hold all of a sequence's queries for several of a key head's query heads.
#pragma once

#include "plan/splits.hpp"

namespace spanattn::plan {

struct DecodingPiece {
  Sequence sequence;
  Interval keys;
  Split split;     // for all heads
  int index = 0;   // among the split's pieces
  int record = 0;  // where the first piece leaves the split for the merge
};

// Each query's list, or each batch row's keys, cut into as many pieces. A job is one piece, for one pack of heads.
struct EvenCut {
  int pieces = 1;
  int piece_length = 0;  // of a list
  int jobs = 0;
};

// A block serves one share for one pack of heads. Neighbouring blocks have the same share, so they read neighbouring
// memory at the same time.
struct Decoding {
  static constexpr int kRows = 64;
  static constexpr int kMostQueries = 32;
  static constexpr int kFixedStepBits = 11;

  Band band;
  int heads = 0;
  int heads_per_key_head = 1;
  int packed_heads = 1;
  int most_queries = 0;  // sequences with more are left to the forward kernel
  int shares = 1;
  // Keys are counted in steps from each sequence's first. With fixed cuts each step is a piece, whatever the shares.
  bool has_fixed_cuts = false;
  int step_bits = 0;                          // a step is 2 to this power
  bool records_by_sequence = has_fixed_cuts;  // or else by the share of its first piece

  [[nodiscard]] SPANATTN_HD int packs_per_key_head() const { return ceil_div(heads_per_key_head, packed_heads); }
  [[nodiscard]] SPANATTN_HD int packs() const { return heads / heads_per_key_head * packs_per_key_head(); }

  [[nodiscard]] SPANATTN_HD Interval heads_of(int pack) const {
    const int first = pack / packs_per_key_head() * heads_per_key_head;
    return Interval{first, first + heads_per_key_head}.slice(pack % packs_per_key_head() * packed_heads, packed_heads);
  }

  // The plan's segments are needed only where the queries have lengths.
  SPANATTN_HD static int count_sequences(const Batch& batch) { return batch.q_bounds ? batch.segments() : batch.rows; }

  SPANATTN_HD static Sequence sequence_of(const Plan& plan, int index) {
    if (plan.batch.q_bounds) return plan.unsorted_sequences[index];
    return clipped(padded_sequence(plan.batch, index), plan.batch);
  }

  // Where a block stands in its share. Steps count along all the sequences.
  struct Cursor {
    int share;
    int quota;  // of each share
    int step;   // the first that has yet to be taken
    int first_sequence = 0;
    int steps_before = 0;  // that sequence
  };

  // Every thread of the team makes these two calls, and gets the same answers.
  template <class Team>
  SPANATTN_HD Cursor start(const Plan& plan, int share, Team& team) const {
    const int count = count_sequences(plan.batch);
    uint64_t total = plan.batch.is_uniform() ? static_cast<uint64_t>(count) * cost_of(plan, 0) : 0;
    for (int first = 0; first < count && !plan.batch.is_uniform(); first += team.size())
      team.exclusive_sum(cost_of(plan, first + team.member()), total);
    const int quota = greater(ceil_div(static_cast<int>(total), shares), start_cost() + 1);
    return {share, quota, share * quota};
  }

  template <class Team>
  SPANATTN_HD bool take_next(const Plan& plan, Cursor& at, Team& team, DecodingPiece& piece) const {
    const Interval left{at.step, (at.share + 1) * at.quota};
    while (!left.empty() && at.first_sequence < count_sequences(plan.batch) && at.steps_before < left.end) {
      uint64_t passed = at.steps_before;
      const int size = cost_of(plan, at.first_sequence + team.member());
      const int start = static_cast<int>(team.exclusive_sum(size, passed)) + start_cost();
      const uint32_t votes = team.ballot(Interval{start, start + size - start_cost()}.overlaps(left));
      if (votes == 0) {
        at.first_sequence += team.size();
        at.steps_before = static_cast<int>(passed);
        continue;
      }
      const int index = at.first_sequence + lowest_bit(votes);
      const int begin = team.broadcast(start, lowest_bit(votes));
      const int steps = team.broadcast(size, lowest_bit(votes)) - start_cost();
      Interval taken = Interval{left.begin - begin, left.end - begin}.clipped(steps);
      if (has_fixed_cuts) taken.end = taken.begin + 1;
      at.step = begin + taken.end;
      const Sequence sequence = sequence_of(plan, index);
      piece = {.sequence = sequence,
               .keys = keys_of(sequence, taken),
               .split = {sequence.batch, sequence.queries, {0, heads}, steps, begin, begin + 1},
               .index = taken.begin,
               .record = index};
      if (!has_fixed_cuts) number_by_share(piece, begin / at.quota, at.share, (begin + steps - 1) / at.quota);
      return true;
    }
    return false;
  }

  // In place of shares, whose search takes longer than a short cache does. A piece may have no keys.
  [[nodiscard]] SPANATTN_HD DecodingPiece even_piece(const Batch& batch, int row, int index, int pieces) const {
    const Sequence sequence = clipped(padded_sequence(batch, row), batch);
    const Interval seen = seen_keys(sequence);
    const int steps = seen.empty() ? 0 : ((seen.size() - 1) >> step_bits) + 1;
    const int64_t length = int64_t{ceil_div(steps, pieces)} << step_bits;
    const Interval keys{seen.at(index * length), seen.at((index + 1) * length)};
    return {.sequence = sequence,
            .keys = steps == 0 || keys.empty() ? Interval{} : keys,
            .split = {row, sequence.queries, {0, heads}, pieces, row * pieces, row * pieces + 1},
            .index = index,
            .record = row};
  }

 private:
  // In steps: the trips to memory before a piece's first product, and its merging.
  [[nodiscard]] SPANATTN_HD int start_cost() const { return has_fixed_cuts ? 0 : 1; }

  [[nodiscard]] SPANATTN_HD Interval seen_keys(const Sequence& sequence) const {
    return band.within(sequence).touched_keys(sequence.queries);
  }

  [[nodiscard]] SPANATTN_HD Interval seen_steps(const Sequence& sequence) const {
    const Interval seen = seen_keys(sequence);
    if (seen.empty()) return {};
    return {(seen.begin - sequence.keys.begin) >> step_bits, ((seen.end - 1 - sequence.keys.begin) >> step_bits) + 1};
  }

  // A sequence without keys still has a step, which writes its zeros.
  [[nodiscard]] SPANATTN_HD int cost_of(const Plan& plan, int index) const {
    if (index >= count_sequences(plan.batch)) return 0;
    const Sequence sequence = sequence_of(plan, index);
    if (sequence.queries.empty() || sequence.queries.size() > most_queries) return 0;
    return start_cost() + greater(seen_steps(sequence).size(), 1);
  }

  [[nodiscard]] SPANATTN_HD Interval keys_of(const Sequence& sequence, Interval steps) const {
    const int first = seen_steps(sequence).begin;
    const auto key_at = [&](int step) { return sequence.keys.at(int64_t{first + step} << step_bits); };
    const Interval keys = Interval{key_at(steps.begin), key_at(steps.end)} & seen_keys(sequence);
    return keys.empty() ? Interval{} : keys;
  }

  // A share has at most one piece that goes on from the share before, and one that the next goes on from.
  SPANATTN_HD void number_by_share(DecodingPiece& piece, int first_share, int share, int last_share) const {
    piece.split.count = last_share - first_share + 1;
    piece.split.first_result = shares + first_share;
    piece.split.second_result = first_share + 1;
    piece.index = share - first_share;
    if (!records_by_sequence) piece.record = share;
  }
};

}  // namespace spanattn::plan
