// What the host hands to an attention kernel of any architecture. The tensors are as aligned.hpp gives them.
#pragma once

#include "core/problem.hpp"
#include "cuda/backward_rows.hpp"
#include "cuda/common/score_changes.hpp"
#include "cuda/schedule.hpp"

namespace spanattn::cuda {

struct ForwardParams {
  TokenTensor q, k, v, out, lse, lse_parts;
  bool merges;
  Scale scale;  // its sign is in q
  Schedule schedule;
  ScoreChanges changes;
};

struct BackwardParams {
  TokenTensor q, k, v, dout, dk, dv;
  QueryRows rows;
  int* dq_marks;  // null unless deterministic: [heads, a job's marks, rows of the plan], zero at first; see DqTurn
  float dk_scale;
  bool accumulates;
  Scale scale;
  Schedule schedule;
  ScoreChanges changes;
};

}  // namespace spanattn::cuda
