// A consumer warpgroup computes the probabilities of every other tile, and half the output's columns from all of them.
#pragma once

#include "cuda/kernels/sm90_latent/shared.cuh"
#include "cuda/tile/latent_rows.cuh"

namespace spanattn::sm90 {

template <class T>
class LatentConsumer {
 public:
  SPANATTN_DEVICE LatentConsumer(const LatentParams& params, LatentShared<T>& shared, int group)
      : params_(params), shared_(shared), group_(group) {}

  SPANATTN_DEVICE void run() {
#pragma unroll 1
    for (uint32_t count = 0;; ++count) {
      shared_.jobs.await(count);
      const cuda::RowJob& job = shared_.job[shared_.jobs.stage(count)];
      if (WarpTeam::uniform(job.rows) == 0) return;
      rows_.start();
      if (const int tiles = WarpTeam::uniform(job.item.tile_count); tiles > 0) {
        shared_.q_channel.await(phases_.of(kQueryPhase));
        phases_.advance(kQueryPhase);
        if (group_ == 0) {
          lead(job, tiles);
        } else {
          follow(job, tiles);
        }
        add_others_sums();
      }
      rows_.finish(params_, job, thread() / cuda::kWarpSize * kWarpRows, group_ * kColumns);
      __syncwarp();
      shared_.jobs.release(count);
    }
  }

 private:
  static constexpr int kColumns = T::kValueSize / 2;
  // After those of K, by owner.
  static constexpr int kQueryPhase = 2;
  static constexpr int kValuePhase = 3;
  // Each is the first of four named barriers, one for each pair of warps.
  enum Meeting : uint8_t { kFromFirst = 1, kFromSecond = 5, kAtEnd = 9 };
  // And one for each consumer's own warps.
  static constexpr int kWidened = 13;

  // The tensor cores run both scores of a pair of tiles, and then both products with V. So the first tile's softmax
  // hides behind the second's scores, and the second's behind the first's product.
  SPANATTN_DEVICE void lead(const cuda::RowJob& job, int tiles) {
#pragma unroll 1
    for (int left = tiles; left > 0; left -= 2) {
      const plan::CellBits visible = issue_scores<0>();
      ptx::wgmma_wait<0>();
      release_keys(left <= 2);
      rows_.apply(rows_.exponentiate(params_, job, scores_, visible));
      send(kFromFirst);
      add_values<0, 0>();
      if (left == 1) break;
      receive(kFromSecond);
      add_values<1, 0>();
    }
  }

  SPANATTN_DEVICE void follow(const cuda::RowJob& job, int tiles) {
    shared_.q_channel.release(0, tiles == 1);
#pragma unroll 1
    for (int left = tiles; left > 1; left -= 2) {
      const plan::CellBits visible = issue_scores<1>();
      receive(kFromFirst);
      issue_values<0, 1>();
      ptx::wgmma_wait<1>();
      release_keys(left <= 3);
      const cuda::Rescale rescale = rows_.exponentiate(params_, job, scores_, visible);
      finish_values<0, 1>();
      rows_.apply(rescale);
      send(kFromSecond);
      add_values<1, 1>();
    }
    if (tiles % 2 == 0) return;
    receive(kFromFirst);
    add_values<0, 1>();
  }

  // In the order in which the halves are loaded.
  template <int kOwner>
  SPANATTN_DEVICE void widen_keys() {
    using Shared = LatentShared<T>;
    const cuda::NarrowTile<typename Shared::Rows, typename Shared::Tile> tile(shared_.buffers[kOwner],
                                                                              ptx::thread_afresh() % kGroupThreads);
#pragma unroll 1
    for (int step = 0; step < 2; ++step) {
      shared_.keys_filled[kOwner][step ^ kOwner].wait(phases_.of(kOwner));
      tile.template widen<T::kElement>(params_.stored.format, step ^ kOwner);
    }
    ptx::fence_async_proxy();
    ptx::sync_named(kWidened + kOwner, kGroupThreads);
  }

  template <int kOwner>
  SPANATTN_DEVICE plan::CellBits issue_scores() {
    if constexpr (T::kHasBytes) widen_keys<kOwner>();
    const auto& keys = shared_.buffers[T::key_buffer(kOwner)];
    const ptx::Descriptor queries = shared_.q.descriptor();
    const ptx::Descriptor first = keys.descriptor();
    uint32_t visible = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (!T::kHasBytes) shared_.keys_filled[kOwner][half].wait(phases_.of(kOwner));
      if (half == 0) visible = shared_.visible[kOwner][phases_.of(kOwner)][thread()];
      if (half == 0) ptx::pin(scores_.values);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = half * 4 * kHalfPanels; step < (half == 0 ? 4 * kHalfPanels : T::kHeadSize / 16); ++step) {
        const uint32_t offset = keys.column_step_bytes(step);
        ptx::wgmma<T::kElement, false>(scores_.values, queries + offset, first + offset, step > 0);
      }
    }
    ptx::wgmma_commit();
    ptx::pin(scores_.values);
    return {{visible, visible >> 16}};
  }

  // After the scores. K's buffer stays in use if it holds V too.
  SPANATTN_DEVICE void release_keys(bool is_last) {
    ptx::pin(scores_.values);
    const int lane = ptx::lane_afresh();
    shared_.q_channel.release(0, is_last, lane);
    if constexpr (!T::kSharesValues) shared_.emptied[0][lane % 2].arrive_if(lane < 2);
  }

  template <int kOwner, int kHalf>
  SPANATTN_DEVICE void issue_values() {
    if constexpr (T::kSharesValues) {
      if constexpr (kOwner != kHalf) shared_.keys_filled[kOwner][kHalf].wait(phases_.of(kOwner));
    } else {
      shared_.values_filled[kHalf].wait(phases_.of(kValuePhase));
      phases_.advance(kValuePhase);
    }
    phases_.advance(kOwner);
    const auto& values = shared_.buffers[T::value_buffer(kOwner)];
    const ptx::Descriptor first = values.descriptor() + kHalf * kHalfPanels * values.kPanelBytes;
    ptx::pin(rows_.out.values);
    ptx::pin(probabilities_.steps);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < T::kTileKeys / 16; ++step)
      ptx::wgmma<T::kElement, true>(rows_.out.values, probabilities_.steps[step], first + values.row_step_bytes(step),
                                    true);
    ptx::wgmma_commit();
    ptx::pin(rows_.out.values);
  }

  template <int kOwner, int kHalf>
  SPANATTN_DEVICE void finish_values() {
    ptx::wgmma_wait<0>();
    ptx::pin(rows_.out.values);
    ptx::pin(probabilities_.steps);
    shared_.emptied[T::value_buffer(kOwner)][kHalf].arrive_if(ptx::lane_afresh() == 0);
  }

  template <int kOwner, int kHalf>
  SPANATTN_DEVICE void add_values() {
    issue_values<kOwner, kHalf>();
    finish_values<kOwner, kHalf>();
  }

  // Messages alternate, so one place serves both ways.
  SPANATTN_DEVICE void send(Meeting meeting) {
    rows_.round(params_, scores_, probabilities_);
#pragma unroll
    for (int n = 0; n < T::kTileKeys / 16; ++n) {
      const uint32_t (&step)[4] = probabilities_.steps[n];
      shared_.probabilities[n][thread()] = {step[0], step[1], step[2], step[3]};
    }
    if (thread() % 4 == 0) shared_.references[thread() / 4] = rows_.softmax.reference();
    ptx::forget_memory();
    ptx::arrive_named(barrier_of(meeting), 2 * cuda::kWarpSize);
  }

  SPANATTN_DEVICE void receive(Meeting meeting) {
    meet(meeting);
    const float4 reference = shared_.references[thread() / 4];
#pragma unroll
    for (int n = 0; n < T::kTileKeys / 16; ++n) {
      const uint4 step = shared_.probabilities[n][thread()];
      uint32_t (&to)[4] = probabilities_.steps[n];
      to[0] = step.x, to[1] = step.y, to[2] = step.z, to[3] = step.w;
    }
    const cuda::Rescale rescale = rows_.softmax.adopt(reference, params_.scale);
    if (!rescale.is_needed) return;
    ptx::wgmma_wait<0>();  // for the scores, as ptxas demands
    ptx::pin(rows_.out.values);
    rows_.apply(rescale);
  }

  SPANATTN_DEVICE void add_others_sums() {
    const auto place = [&](int group) { return reinterpret_cast<float4*>(&shared_.probabilities[group][thread()]); };
    meet(kAtEnd);
    *place(group_) = rows_.softmax.sums();
    meet(kAtEnd);
    rows_.softmax.add_sums(*place(1 - group_));
    meet(kAtEnd);
  }

  SPANATTN_DEVICE static void meet(Meeting meeting) {
    ptx::forget_memory();
    ptx::sync_named(barrier_of(meeting), 2 * cuda::kWarpSize);
    ptx::forget_memory();
  }

  SPANATTN_DEVICE static int barrier_of(Meeting meeting) { return meeting + thread() / cuda::kWarpSize; }
  SPANATTN_DEVICE static int thread() { return static_cast<int>(threadIdx.x % kGroupThreads); }

  const LatentParams& params_;
  LatentShared<T>& shared_;
  int group_;
  Phases phases_;
  cuda::LatentRows<T::kElement, kColumns> rows_;
  Accumulator<T::kTileKeys> scores_;
  Operand<T::kTileKeys> probabilities_;
};

}  // namespace spanattn::sm90
