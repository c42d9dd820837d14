// Launching the attention kernels of a route. The device must be current.
#pragma once

#include "cuda/kernels/params.hpp"
#include "route/workspace.hpp"

namespace spanattn::cuda {

// The lean kernel, the general one or both, and the merge of the last wave if that is cut. The caller gives the
// parameters that are particular to its pass.
void launch_main(const Problem& problem, const route::Route& route, const plan::Plan& plan,
                 const route::MainScratch& scratch, ForwardParams params);
void launch_main(const Problem& problem, const route::Route& route, const plan::Plan& plan,
                 const route::MainScratch& scratch, BackwardParams params);
void launch_main(const Problem& problem, const route::Route& route, const plan::Plan& plan,
                 const route::MainScratch& scratch, EightBitParams params);

void launch_short(const Problem& problem, const route::Route& route, const plan::Plan& plan, ForwardParams params);
void launch_short(const Problem& problem, const route::Route& route, const plan::Plan& plan, BackwardParams params);

// If the batch has lengths of queries, the segments of the workspace's plan must have been made.
void launch_decoder(const Problem& problem, const route::Route& route, const route::ForwardWorkspace& workspace,
                    const ForwardParams& common);

void launch_listed(const Problem& problem, const route::Route& route, const BackwardParams& common);

}  // namespace spanattn::cuda
