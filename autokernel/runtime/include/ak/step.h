// The contract of a kernel step. Every thread of the team runs the step once; a barrier follows it.
#pragma once
#include <stdint.h>

#define AK_INLINE inline __attribute__((always_inline))
#define AK_LAMBDA __attribute__((always_inline))  // after a lambda's parameters
#define AK_STEP(name) extern "C" void name(const ak::Step& step)

namespace ak {

using Index = int64_t;

struct Step {
  void* const* buffers;  // the step's reads, then its writes
  const Index* sizes;
  int thread, threads;
  Index* ticket;  // shared by the team, and zero when the step starts
  int* failed;

  template <class T>
  T* buffer(int position) const { return static_cast<T*>(buffers[position]); }

  // An index that came from data. Out of range, it reads as 0 and the call raises IndexError.
  Index checked(Index index, Index size) const {
    if (index >= 0 && index < size) return index;
    __atomic_store_n(failed, 1, __ATOMIC_RELAXED);
    return 0;
  }
};

constexpr Index least(Index a, Index b) { return a < b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

enum Sharing {
  even,     // one equal range per thread
  dynamic,  // threads take `grain` units at a time, so a slow core does less
  serial,   // the first thread does it all, so no cache line changes cores
};

// Divides the units [0, count) among the team: work(begin, end).
template <Sharing SHARING, class Work>
AK_INLINE void share(const Step& step, Index count, Index grain, Work work) {
  if constexpr (SHARING == dynamic) {
    for (Index begin; (begin = __atomic_fetch_add(step.ticket, grain, __ATOMIC_RELAXED)) < count;)
      work(begin, least(begin + grain, count));
  } else if constexpr (SHARING == even) {
    work(count * step.thread / step.threads, count * (step.thread + 1) / step.threads);
  } else if (step.thread == 0) {
    work(Index{0}, count);
  }
}

// The same, one unit at a time: work(unit).
template <Sharing SHARING, class Work>
AK_INLINE void for_each(const Step& step, Index count, Work work) {
  share<SHARING>(step, count, ceil_div(count, 8 * step.threads), [&](Index begin, Index end) {
    for (Index unit = begin; unit < end; ++unit) work(unit);
  });
}

}  // namespace ak
