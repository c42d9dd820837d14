// The options of an sm90 forward kernel, in stages. A kernel that has only one needs no branches between them, and has
// the registers to work ahead. Its results have the same bits.
#pragma once

#include "cuda/kernels/claims.hpp"
#include "cuda/tile/fragment_options.cuh"
#include "cuda/tile/swizzled_tile.cuh"

namespace spanattn::cuda {

// With `kIsOpen` the tile is whole, and hides nothing.
template <SoleOption kOption, Element kElement, int kColumns, bool kIsOpen>
class ForwardOptions;

template <int kColumns>
class OptionStages : public FragmentOptions<kColumns> {
 public:
  using FragmentOptions<kColumns>::FragmentOptions;

  SPANATTN_DEVICE void start() {}  // while the tensor cores are on the scores
  SPANATTN_DEVICE void change(Accumulator<kColumns>& /*scores*/) const {}
  SPANATTN_DEVICE void fill_gaps() {}  // between the exponentials
  SPANATTN_DEVICE void drop(Operand<kColumns>& /*probabilities*/) const {}
};

template <Element kElement, int kColumns, bool kIsOpen>
class ForwardOptions<SoleOption::kNone, kElement, kColumns, kIsOpen> : public OptionStages<kColumns> {
 public:
  using OptionStages<kColumns>::OptionStages;

  SPANATTN_DEVICE void start() {
    if (this->drops()) kept_ = this->template kept</*kByKeys=*/false>();
  }
  SPANATTN_DEVICE void change(Accumulator<kColumns>& scores) const {
    FragmentOptions<kColumns>::change(scores, [](int, const auto&) {});
  }
  SPANATTN_DEVICE void drop(Operand<kColumns>& probabilities) const {
    if (this->drops()) probabilities.clear_all_but(kept_);
  }

 private:
  plan::CellBits kept_;
};

template <Element kElement, int kColumns, bool kIsOpen>
class ForwardOptions<SoleOption::kSoftcap, kElement, kColumns, kIsOpen> : public OptionStages<kColumns> {
 public:
  using OptionStages<kColumns>::OptionStages;

  SPANATTN_DEVICE void change(Accumulator<kColumns>& scores) const {
    cap_scores(this->changes_, scores, [](int, const auto&) {});
  }
};

template <Element kElement, int kColumns, bool kIsOpen>
class ForwardOptions<SoleOption::kAlibi, kElement, kColumns, kIsOpen> : public OptionStages<kColumns> {
 public:
  using OptionStages<kColumns>::OptionStages;

  SPANATTN_DEVICE void start() { alibi_ = this->find_alibi(); }
  SPANATTN_DEVICE void change(Accumulator<kColumns>& scores) const {
    scale_scores(this->changes_, scores);
    alibi_.add_to(scores);
  }

 private:
  Alibi alibi_;
};

// The first addend is read 16 bytes at a time, if it has the kernel's dtype and lies so.
template <Element kElement, int kColumns, bool kIsOpen>
class ForwardOptions<SoleOption::kAddends, kElement, kColumns, kIsOpen> : public OptionStages<kColumns> {
 public:
  using OptionStages<kColumns>::OptionStages;

  SPANATTN_DEVICE void start() {
    const CellTensor& addend = this->options_.addends[0].values;
    if (addend.dtype != dtype_of(kElement) || addend.key_stride != 1 || !this->is_added(0)) return;
    const uint16_t* rows[] = {this->template row_in<uint16_t>(addend, 0), this->template row_in<uint16_t>(addend, 1)};
    const auto addresses = reinterpret_cast<uintptr_t>(rows[0]) | reinterpret_cast<uintptr_t>(rows[1]);
    if (WarpTeam::any(addresses % sizeof(uint4) != 0 || this->empty_columns_ != 0)) return;
#pragma unroll
    for (int n = 0; n < kReads; ++n)
      eights_[n] = __ldg(reinterpret_cast<const uint4*>(rows[n % 2]) + this->lane_ % 4 + n / 2 * 4);
    has_read_ = true;
    prefetch_next(addend);
  }

  SPANATTN_DEVICE void change(Accumulator<kColumns>& scores) const {
    scale_scores(this->changes_, scores);
    if (has_read_) add_eights(scores);
    this->add_addends(has_read_ ? 1 : 0, scores);
  }

 private:
  static constexpr int kReads = kColumns / 16;
  static_assert(kColumns % 32 == 0);

  // The next tile is probably the one beside this. Each of a row's four lanes asks for one line of its two rows.
  SPANATTN_DEVICE void prefetch_next(const CellTensor& addend) const {
    const int lane = ptx::lane_afresh();
    const int column = lesser(kColumns + lane % 2 * 64, this->item_.region.keys.end - 1 - this->first_key_);
    ptx::prefetch(this->template row_in<uint16_t>(addend, lane / 2 % 2) + column);
  }

  // A row's four lanes trade their pairs, as a 4 x 4 matrix is transposed.
  SPANATTN_DEVICE void transpose(uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int distance = 1; distance <= 2; ++distance) {
      const bool is_upper = (this->lane_ & distance) != 0;
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        uint32_t& lower = pairs[n * (3 - distance)];
        uint32_t& upper = pairs[n * (3 - distance) + distance];
        const uint32_t traded = __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, distance);
        lower = is_upper ? traded : lower;
        upper = is_upper ? upper : traded;
      }
    }
  }

  SPANATTN_DEVICE void add_eights(Accumulator<kColumns>& scores) const {
#pragma unroll
    for (int n = 0; n < kReads; ++n) {
      uint32_t pairs[] = {eights_[n].x, eights_[n].y, eights_[n].z, eights_[n].w};
      transpose(pairs);
#pragma unroll
      for (int m = 0; m < 8; ++m) {
        float& score = scores.values[n / 2 * 16 + m / 2 * 4 + n % 2 * 2 + m % 2];
        score = __fadd_rn(score, ptx::unpack<kElement>(pairs[m / 2], m % 2 != 0));
      }
    }
  }

  bool has_read_ = false;
  // For each 32 columns, this lane's eight of both its rows. Without a first value they would stay live for ever.
  uint4 eights_[kReads]{};
};

template <Element kElement, int kColumns>
class ForwardOptions<SoleOption::kDropout, kElement, kColumns, /*kIsOpen=*/false>
    : public ForwardOptions<SoleOption::kNone, kElement, kColumns, false> {
 public:
  using ForwardOptions<SoleOption::kNone, kElement, kColumns, false>::ForwardOptions;

  SPANATTN_DEVICE void change(Accumulator<kColumns>& /*scores*/) const {}
};

// The kernel takes no parts, so a whole tile starts where a block of the draws does. A draw's words then lie as the
// probabilities' pairs do, and become their masks.
template <Element kElement, int kColumns>
class ForwardOptions<SoleOption::kDropout, kElement, kColumns, /*kIsOpen=*/true> : public OptionStages<kColumns> {
 public:
  using OptionStages<kColumns>::OptionStages;

  SPANATTN_DEVICE void start() { fragment_ = this->template dropout_fragment</*kByKeys=*/false>(); }

  SPANATTN_DEVICE void fill_gaps() {
#pragma unroll
    for (int step = 0; step < dropped_.kSteps; ++step) {
      const DropoutDraw drawn =
          fragment_.draw_block(fragment_.first_row >> 4, (fragment_.first_column >> 4) + step, this->lane_);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const uint32_t word = drawn.words[n];
        dropped_.steps[step][n] =
            ptx::spread_signs((word & 0xFFFFU) - fragment_.threshold, (word >> 16) - fragment_.threshold);
      }
      ptx::pin(dropped_.steps[step]);
    }
  }

  SPANATTN_DEVICE void drop(Operand<kColumns>& probabilities) const {
#pragma unroll
    for (int n = 0; n < kColumns / 4; ++n) probabilities.steps[n / 4][n % 4] &= ~dropped_.steps[n / 4][n % 4];
  }

 private:
  DropoutFragment<kColumns, /*kByKeys=*/false> fragment_;
  Operand<kColumns> dropped_;
};

}  // namespace spanattn::cuda
