// One thread's forward kernel, for keys in any format. It widens a tile that the kernel cannot read to float32.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "core/stored_keys.hpp"
#include "cpu/kernels.hpp"

namespace spanattn::cpu {

class KeyReader {
 public:
  explicit KeyReader(const Problem& problem);

  [[nodiscard]] ForwardRows& member(int index) const { return kernel_->member(index); }

  // As the kernel's own.
  void pack(int index, const Rows& rows, Tile tile, int members);

 private:
  void widen(Pages::Place place, int sequence, int head, float* key, float* value) const;

  const Problem& problem_;
  StoredKeys stored_;
  std::vector<float> keys_, values_;
  std::array<Pages::Place, kTileColumns> places_{};
  std::unique_ptr<Problem> widened_;  // whose k and v are those two; null for plain keys
  std::unique_ptr<ForwardKernel> kernel_;
};

}  // namespace spanattn::cpu
