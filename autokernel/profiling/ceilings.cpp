// Loops that do nothing but multiply-add, or nothing but read. Each thread stores one vector, so none is dead code.
#include "ak/vec.h"

using namespace ak;

// sizes: rounds. A round is one multiply-add on each of kLanes floats.
AK_STEP(multiply_add) {
  constexpr int kLanes = 192;
  constexpr int kChains = 12;  // enough to hide the latency, and few enough for 16 registers
  const float* data = step.buffer<float>(0);
  const Vec scale = splat(data[0]), shift = splat(data[1]);
  Vec chains[kChains];
  for (int chain = 0; chain < kChains; ++chain) chains[chain] = load(data + chain * W);
  for (Index rounds = step.sizes[0] * (kLanes / kChains / W); rounds > 0; --rounds) {
#pragma GCC unroll 12
    for (int chain = 0; chain < kChains; ++chain) chains[chain] = chains[chain] * scale + shift;
  }
  for (int chain = 1; chain < kChains; ++chain) chains[0] += chains[chain];
  store(step.buffer<float>(1) + step.thread * W, chains[0]);
}

template <int STREAMS>
void read_streams(const Step& step) {
  constexpr int kChains = 8;
  const Index length = step.sizes[0] / STREAMS, run = kChains / STREAMS * W;
  const float* data = step.buffer<float>(0) + step.thread * step.sizes[0];
  Vec sums[kChains] = {};
  for (Index pass = 0; pass < step.sizes[1]; ++pass)
    for (Index at = 0; at + run <= length; at += run) {
#pragma GCC unroll 8
      for (int chain = 0; chain < kChains; ++chain)
        sums[chain] += load(data + chain % STREAMS * length + at + chain / STREAMS * W);
    }
  for (int chain = 1; chain < kChains; ++chain) sums[0] += sums[chain];
  store(step.buffer<float>(1) + step.thread * W, sums[0]);
}

// sizes: floats per thread, passes. Some processors read several streams faster, and others one.
AK_STEP(read_floats) { read_streams<8>(step); }
AK_STEP(read_in_order) { read_streams<1>(step); }
