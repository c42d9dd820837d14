// Forward jobs that one thread runs side by side, so that it fetches and packs each tile of their keys only once.
//
// A job meets its tiles in the same order in any bundle, so bundles change no result.
#pragma once

#include <deque>
#include <optional>

#include "cpu/key_reader.hpp"
#include "cpu/tiles.hpp"

namespace spanattn::cpu {

class Bundle {
 public:
  Bundle(const Problem& problem, const plan::Plan& plan) : problem_(problem), plan_(plan), keys_(problem) {}

  // Indices rise from 0, and stay below kMaxBundle. All members have one sequence and one key head.
  void begin(int index, const plan::WorkItem& item, plan::Interval heads, plan::Interval tiles);
  // Takes the members that have begun through all their tiles.
  void attend();

  [[nodiscard]] const Rows& rows(int index) const { return members_[index].rows; }
  [[nodiscard]] ForwardRows& member(int index) const { return keys_.member(index); }

 private:
  struct Member {
    Member(const Problem& problem, const plan::Plan& plan) : reader(problem, plan) {}

    TileReader reader;
    Rows rows;
    std::optional<Tile> tile;  // the next
  };

  [[nodiscard]] std::optional<int> furthest_behind() const;

  const Problem& problem_;
  const plan::Plan& plan_;
  KeyReader keys_;
  std::deque<Member> members_;  // a tile points into its reader, which must not move
};

}  // namespace spanattn::cpu
