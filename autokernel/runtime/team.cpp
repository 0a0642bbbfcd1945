// Runs a table of kernel steps in one parallel region of torch's own OpenMP pool.
#include <sched.h>
#include <string.h>

#include "ak/step.h"

using ak::Index;

namespace {

// Taken from the library that torch has loaded. Linking one of our own could start a second pool.
struct OpenMp {
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags);
  int (*thread)();
  int (*threads)();
};

struct Team {
  const OpenMp* openmp;
  const Index* table;
  char* const* bases;
  int failed = 0;
  alignas(128) Index ticket = 0;
  alignas(128) int arrived = 0;
  int phase = 0;
};

constexpr int SPINS_BEFORE_YIELD = 2000;

// OpenMP's barrier makes a system call each time, which costs more than a small step.
void barrier(Team& team, int threads) {
  const int phase = __atomic_load_n(&team.phase, __ATOMIC_RELAXED);
  if (__atomic_add_fetch(&team.arrived, 1, __ATOMIC_ACQ_REL) == threads) {
    team.arrived = 0;
    team.ticket = 0;
    __atomic_store_n(&team.phase, phase + 1, __ATOMIC_RELEASE);
    return;
  }
  for (Index spins = 0; __atomic_load_n(&team.phase, __ATOMIC_ACQUIRE) == phase; ++spins) {
    if (spins > SPINS_BEFORE_YIELD) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
}

// The table holds, per step: its function, the counts of its buffers and sizes, (base, offset, offset per
// thread) for each buffer, and (base, value) for each size: one that varies is held as a base. A zero ends it.
void run_steps(void* shared) {
  Team& team = *static_cast<Team*>(shared);
  const int thread = team.openmp->thread(), threads = team.openmp->threads();
  for (const Index* entry = team.table; *entry;) {
    const auto function = reinterpret_cast<void (*)(const ak::Step&)>(entry[0]);
    const Index buffer_count = entry[1], size_count = entry[2];
    void* buffers[buffer_count + 1];
    entry += 3;
    for (Index i = 0; i < buffer_count; ++i, entry += 3)
      buffers[i] = team.bases[entry[0]] + entry[1] + entry[2] * thread;
    Index sizes[size_count + 1];
    for (Index i = 0; i < size_count; ++i, entry += 2)
      sizes[i] = entry[0] ? reinterpret_cast<Index>(team.bases[entry[0]]) : entry[1];
    function({buffers, sizes, thread, threads, &team.ticket, &team.failed});
    if (*entry) barrier(team, threads);
  }
}

}  // namespace

extern "C" int run_team(const OpenMp* openmp, const Index* table, char* const* bases, int threads) {
  Team team{openmp, table, bases};
  openmp->parallel(run_steps, &team, threads, 0);
  return team.failed;
}

// A checksum of `count` spans, each an address and a length of at most 8 bytes.
extern "C" uint64_t checksum(const Index* spans, Index count) {
  uint64_t sum = 0;
  for (Index i = 0; i < count; ++i) {
    uint64_t word = 0;
    const void* address = reinterpret_cast<const void*>(spans[2 * i]);
    spans[2 * i + 1] == 8 ? memcpy(&word, address, 8) : memcpy(&word, address, spans[2 * i + 1]);
    sum = (sum ^ word) * 0x9e3779b97f4a7c15u;
    sum ^= sum >> 32;
  }
  return sum;
}
