// What the host hands to a backward kernel.
#pragma once

#include <cuda.h>

#include "core/problem.hpp"
#include "cuda/backward_rows.hpp"
#include "cuda/common/score_changes.hpp"
#include "cuda/sm90/backward/config.hpp"
#include "cuda/sm90/schedule.hpp"

namespace spanattn::sm90 {

inline constexpr int kDqMarksPerJob = BackwardConfig::kGroups;

struct BackwardParams {
  CUtensorMap q_map, k_map, v_map, dout_map;  // all clip; see tensor_map.hpp
  TokenTensor dk, dv;
  cuda::QueryRows rows;
  int* dq_marks;  // null unless deterministic: [heads, kDqMarksPerJob, rows of the plan], zero at first; see DqTurn
  float dk_scale;
  bool accumulates;
  Scale scale;
  Schedule schedule;
  cuda::ScoreChanges changes;
};

struct BackwardKernel {
  KernelImage image;
  BackwardConfig config;
};

// Defined by one object file for each kernel.
template <spanattn_dtype kDtype, const BackwardConfig& kConfig>
BackwardKernel backward_kernel();

}  // namespace spanattn::sm90
