// Validating a mask.
#pragma once

#include <spanattn/spanattn.h>

#include <vector>

#include "api/views.hpp"
#include "core/audit.hpp"
#include "plan/geometry.hpp"

namespace spanattn::api {

// A copy of the caller's mask whose structure, dtypes and shapes fit the extent.
class CheckedMask {
 public:
  // A null mask shows every cell. Without a part, the extent is the whole problem's.
  CheckedMask(const spanattn_mask* mask, spanattn_extent extent, const spanattn_part* part = nullptr);

  void need_device(spanattn_device device) const;
  // Reads the tensors that lie on the host.
  void check_values() const;
  // Of the tensors that lie on `reader`, and of a cache's pages. Empty if there is nothing to read.
  [[nodiscard]] std::vector<Audit> audits(spanattn_device reader, const Pages& pages = {},
                                          const plan::Band& band = {}) const;
  [[nodiscard]] bool is_validated() const { return mask_.is_validated != 0; }

  [[nodiscard]] int64_t sequences() const;
  [[nodiscard]] spanattn_extent extent() const { return extent_; }
  [[nodiscard]] bool is_part() const;
  [[nodiscard]] int first_head() const { return static_cast<int>(part_.first_head); }
  // In the order of their terms.
  [[nodiscard]] std::vector<spanattn_tensor> dense_masks() const;
  // The geometry is the rest of the mask.
  [[nodiscard]] Listing listing() const;
  [[nodiscard]] plan::Geometry geometry() const;

 private:
  template <class Visit>
  void for_each_tensor(const Visit& visit) const;
  void check_part() const;
  void check_layout() const;
  void check_terms() const;

  spanattn_extent extent_;
  spanattn_part part_;
  spanattn_mask mask_{};
  std::vector<spanattn_term> terms_;
};

// One column of a vector or matrix of int32 or int64. Null if the tensor is absent.
plan::Integers integers_of(const spanattn_tensor& tensor, int column = 0);

// Null also if the tensor lies on another kind of device than `reader`.
plan::Integers integers_on(spanattn_device reader, const spanattn_tensor& tensor, int column = 0);

// The sequences of a vector of cumulative lengths, whose shape and dtype it checks.
int64_t count_packed(Argument offsets);

}  // namespace spanattn::api
