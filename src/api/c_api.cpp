// The C ABI: the only place that catches exceptions.
#include <spanattn/spanattn.h>

#include <cmath>
#include <cstdio>
#include <exception>
#include <string>

#include "api/append.hpp"
#include "api/devices.hpp"
#include "api/faults.hpp"
#include "api/mask.hpp"
#include "api/merge.hpp"
#include "api/pages.hpp"
#include "api/passes.hpp"
#include "api/top_blocks.hpp"
#include "api/views.hpp"
#include "cpu/levels.hpp"
#include "plan/balance.hpp"
#include "plan/fit.hpp"
#include "plan/host_planner.hpp"
#include "plan/neighborhood.hpp"
#include "plan/radial.hpp"
#include "route/plan_limits.hpp"

namespace spanattn::api {
namespace {

std::string& last_error() {
  thread_local std::string message;
  return message;
}

template <class Work>
spanattn_status guarded(const Work& work) {
  try {
    work();
    return SPANATTN_OK;
  } catch (const Failure& failure) {
    last_error() = failure.what();
    return failure.status();
  } catch (const std::exception& exception) {
    last_error() = exception.what();
    return SPANATTN_FAILED;
  }
}

spanattn_tile_counts count_tiles(const spanattn_mask* mask, spanattn_extent extent, plan::TileShape tile) {
  constexpr int kMaxTile = 1 << 16;
  if (std::min(tile.queries, tile.keys) < 1 || std::max(tile.queries, tile.keys) > kMaxTile) {
    bad_value("the tile is ", tile.queries, " x ", tile.keys, "; each side must be from 1 to ", kMaxTile);
  }
  const CheckedMask checked(mask, extent);
  checked.need_device(kHostDevice);
  const plan::Geometry geometry = checked.geometry();
  route::checked_plan(geometry, tile, nullptr);
  const Listing listing = checked.listing();
  const int64_t list_tiles = extent.batch * extent.heads * extent.queries * ceil_div(listing.length, tile.keys);
  const plan::TileCounts visited =
      listing ? plan::TileCounts{.partial = list_tiles} : plan::count_tiles(geometry, tile);
  const int64_t grid = extent.batch * extent.heads * ceil_div<int64_t>(extent.queries, tile.queries) *
                       ceil_div<int64_t>(extent.keys, tile.keys);
  // Each packed sequence starts a tile, so many short ones can visit more tiles than one grid has.
  return {visited.full, visited.partial, std::max<int64_t>(0, grid - visited.full - visited.partial)};
}

void count_cells(const CheckedMask& mask, int unit, double* query_cells, uint8_t* seen_keys) {
  if (unit < 1) bad_value("unit is ", unit, "; it must be at least 1");
  if (query_cells == nullptr || seen_keys == nullptr) bad_value("query_cells or seen_keys is null");
  mask.need_device(kHostDevice);
  const auto units = [&](int64_t tokens) { return ceil_div<size_t>(tokens, unit); };
  plan::count_cells(mask.geometry(), unit, {query_cells, units(mask.extent().queries)},
                    {seen_keys, units(mask.extent().keys)});
}

void deal(const double* costs, int count, int ranks, int32_t* owners) {
  if (count < 0) bad_value("count is ", count, "; it must not be negative");
  if (ranks < 1) bad_value("ranks is ", ranks, "; it must be at least 1");
  if (costs == nullptr || owners == nullptr) bad_value("costs or owners is null");
  const std::span units(costs, count);
  if (!std::ranges::all_of(units, [](double cost) { return std::isfinite(cost) && cost >= 0; })) {
    bad_value("costs must be finite and not negative");
  }
  plan::deal(units, ranks, {owners, units.size()});
}

void check_neighborhood(plan::Video video, const double* coefficient, int64_t count, double min_width) {
  if (video.frames < 1) bad_value("num_frames is ", video.frames, "; it must be at least 1");
  if (video.tokens < video.frames || video.tokens > plan::kMaxTokens) {
    bad_value("tokens is ", video.tokens, "; it must be at least num_frames, ", video.frames, ", and under 2^31");
  }
  if (coefficient == nullptr) {
    if (min_width != 1) bad_value("min_width is ", min_width, ", but only the rule with a coefficient has one; pass 1");
    return;
  }
  if (count < 0 || count > video.frames) {
    bad_value("coefficient has ", count, " entries; it may have at most num_frames, ", video.frames);
  }
  const std::span widths(coefficient, count);
  if (!std::isfinite(min_width) || !std::ranges::all_of(widths, [](double width) { return std::isfinite(width); })) {
    bad_value("coefficient and min_width must be finite");
  }
}

template <class Number>
void neighborhood(plan::Video video, const double* coefficient, int64_t count, double min_width, Number* result) {
  if (coefficient == nullptr) return plan::original_neighborhood(video, result);
  plan::current_neighborhood(video, std::span(coefficient, count), min_width, result);
}

}  // namespace
}  // namespace spanattn::api

namespace api = spanattn::api;

const char* spanattn_version() { return SPANATTN_VERSION; }

const char* spanattn_last_error() { return api::last_error().c_str(); }

spanattn_status spanattn_check_backend(int32_t backend, spanattn_device device) {
  return api::guarded([&] {
    const std::string why = api::why_unusable(backend, device);
    if (!why.empty()) throw spanattn::Failure(SPANATTN_UNSUPPORTED, why);
  });
}

spanattn_status spanattn_cpu_level(const char** name) {
  return api::guarded([&] {
    if (name == nullptr) spanattn::bad_value("name is null");
    *name = spanattn::cpu::current_level().name;
  });
}

spanattn_status spanattn_prepare(const spanattn_call* call, spanattn_dispatch* dispatch) {
  return api::guarded([&] { api::write_struct("dispatch", api::prepare(call), dispatch); });
}

spanattn_status spanattn_plan(const spanattn_call* call) {
  return api::guarded([&] { api::make_plan(call); });
}

spanattn_status spanattn_quantise(const spanattn_call* call) {
  return api::guarded([&] { api::quantise(call); });
}

spanattn_status spanattn_forward(const spanattn_call* call) {
  return api::guarded([&] { api::run(call, false); });
}

spanattn_status spanattn_backward(const spanattn_call* call) {
  return api::guarded([&] { api::run(call, true); });
}

spanattn_status spanattn_merge(const spanattn_merging* merging) {
  return api::guarded([&] {
    api::report_earlier_fault(api::read_struct("merging", merging).out.device);
    api::merge(merging);
  });
}

spanattn_status spanattn_append(const spanattn_appending* appending) {
  return api::guarded([&] { api::append(appending); });
}

spanattn_status spanattn_prepare_top_blocks(const spanattn_block_choice* choice, size_t* workspace_bytes) {
  return api::guarded([&] {
    if (workspace_bytes == nullptr) spanattn::bad_value("workspace_bytes is null");
    *workspace_bytes = api::prepare_top_blocks(choice);
  });
}

spanattn_status spanattn_top_blocks(const spanattn_block_choice* choice) {
  return api::guarded([&] { api::choose_top_blocks(choice); });
}

spanattn_status spanattn_check_device(spanattn_device device) {
  return api::guarded([&] { api::report_earlier_fault(device); });
}

spanattn_status spanattn_check_append(const spanattn_appending* appending) {
  return api::guarded([&] { api::check_appended_values(appending); });
}

spanattn_status spanattn_check_pages(const spanattn_call* call) {
  return api::guarded([&] { api::check_page_values(call); });
}

spanattn_status spanattn_check_mask(const spanattn_mask* mask, spanattn_extent extent) {
  return api::guarded([&] { api::CheckedMask(mask, extent).check_values(); });
}

spanattn_status spanattn_count_tiles(const spanattn_mask* mask, spanattn_extent extent, int32_t tile_queries,
                                     int32_t tile_keys, spanattn_tile_counts* counts) {
  return api::guarded([&] {
    if (counts == nullptr) spanattn::bad_value("counts is null");
    *counts = api::count_tiles(mask, extent, {tile_queries, tile_keys});
  });
}

spanattn_status spanattn_count_cells(const spanattn_mask* mask, spanattn_extent extent, const spanattn_part* part,
                                     int32_t unit, double* query_cells, uint8_t* seen_keys) {
  return api::guarded([&] { api::count_cells({mask, extent, part}, unit, query_cells, seen_keys); });
}

spanattn_status spanattn_fit_bits(const spanattn_term* bits, spanattn_extent extent, spanattn_fit* fit) {
  return api::guarded([&] {
    const spanattn_mask alone{.size = sizeof(spanattn_mask), .term_count = 1, .terms = bits};
    const api::CheckedMask checked(&alone, extent);
    checked.need_device(api::kHostDevice);
    if (bits->kind != SPANATTN_BITS) spanattn::bad_value("the term's kind is ", bits->kind, "; it must be BITS");
    if (fit == nullptr || (fit->ids == nullptr && extent.batch * extent.queries > 0))
      spanattn::bad_value("fit or its ids is null");
    spanattn::plan::fit_bits(checked.geometry().pattern.leaves[0], extent, *fit);
  });
}

spanattn_status spanattn_deal(const double* costs, int32_t count, int32_t ranks, int32_t* owners) {
  return api::guarded([&] { api::deal(costs, count, ranks, owners); });
}

spanattn_status spanattn_neighborhood(int64_t tokens, int64_t frames, const double* coefficient,
                                      int64_t coefficient_count, double min_width, uint8_t* keep) {
  return api::guarded([&] {
    api::check_neighborhood({tokens, frames}, coefficient, coefficient_count, min_width);
    if (keep == nullptr) spanattn::bad_value("keep is null");
    api::neighborhood({tokens, frames}, coefficient, coefficient_count, min_width, keep);
  });
}

spanattn_status spanattn_neighborhood_spans(int64_t tokens, int64_t frames, const double* coefficient,
                                            int64_t coefficient_count, double min_width, int32_t* ranges) {
  return api::guarded([&] {
    api::check_neighborhood({tokens, frames}, coefficient, coefficient_count, min_width);
    spanattn::route::check_runs({tokens, frames});
    if (ranges != nullptr) api::neighborhood({tokens, frames}, coefficient, coefficient_count, min_width, ranges);
  });
}

spanattn_status spanattn_radial(int64_t tokens, int64_t frames, uint8_t* keep) {
  return api::guarded([&] {
    const spanattn::plan::Video video{tokens, frames};
    api::check_neighborhood(video, nullptr, 0, 1);
    if (video.blocks() * video.blocks() > int64_t{1} << 31) {
      spanattn::bad_value("tokens is ", tokens, "; a radial mask may have at most 5.9 million");
    }
    if (keep != nullptr) spanattn::plan::radial(video, keep);
  });
}
