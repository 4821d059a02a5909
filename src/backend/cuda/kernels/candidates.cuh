// Picks out the logits that a row's shortlist needs, so that only those go to the host. A block has one row.
//
// Each thread finds the highest of its share of the tokens that are not demoted. If the shortlist asks for `k` logits,
// then the `k`th highest of those maxima is a *threshold* that at least `k` tokens reach. All that reach it are
// candidates.
#pragma once
#include "rowwise.cuh"

constexpr unsigned MOST_CANDIDATES = 255;

struct Candidate {
    unsigned token;
    float logit;
};

struct Shortlist {
    // Each token once. The kernel keeps their logits here while it hides them.
    Candidate* demoted;
    int demoted_count;
    int count;
};

// If there are more than the list has room for, the host reads the whole row.
struct Candidates {
    unsigned long long count;
    Candidate list[MOST_CANDIDATES];
};

struct Selection {
    Columns logits;
    const Shortlist* shortlists;
    Candidates* found;
};

DEVICE void select_candidates(const Selection& selection) {
    struct Memory {
        float highest[THREADS];
        float threshold;
        unsigned count;
    };
    Memory& memory = shared<Memory>();
    const int thread = threadIdx.x, vocabulary = selection.logits.count;
    const Shortlist shortlist = selection.shortlists[blockIdx.x];
    float* logits = selection.logits.row(blockIdx.x);
    Candidates& found = selection.found[blockIdx.x];
    auto for_each_logit = [&](auto use) {
        in_batches<32>(thread, vocabulary, THREADS, [&](int i) { return logits[i]; }, use);
    };

    for (int i = thread; i < shortlist.demoted_count; i += THREADS) {
        shortlist.demoted[i].logit = logits[shortlist.demoted[i].token];
        logits[shortlist.demoted[i].token] = minus_infinity();
    }
    __syncthreads();
    // A NaN counts as the highest of all, since the host must see it.
    float highest = minus_infinity();
    for_each_logit([&](int, float logit) { highest = fmaxf(highest, logit == logit ? logit : -minus_infinity()); });
    memory.highest[thread] = highest;
    __syncthreads();

    int rank = 0;
    for (int other = 0; other < THREADS; other++)
        rank += memory.highest[other] > highest || (memory.highest[other] == highest && other < thread);
    if (rank == shortlist.count - 1) {
        memory.threshold = highest;
        memory.count = 0;
    }
    for (int i = thread; i < shortlist.demoted_count; i += THREADS)
        logits[shortlist.demoted[i].token] = shortlist.demoted[i].logit;
    __syncthreads();

    const float threshold = memory.threshold;
    for_each_logit([&](int token, float logit) {
        if (logit < threshold) return;
        const unsigned slot = atomicAdd(&memory.count, 1u);
        if (slot < MOST_CANDIDATES) found.list[slot] = {unsigned(token), logit};
    });
    __syncthreads();
    if (thread == 0) found.count = memory.count;
}
