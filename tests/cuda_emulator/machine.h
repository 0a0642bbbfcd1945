// What an emulated kernel asks of the emulated device, which driver.cpp implements.
#pragma once
#include <cstddef>

namespace machine {

struct Dim { unsigned x, y, z; };
struct Place { Dim thread, block, threads, blocks; };
struct Offer { alignas(16) unsigned char bytes[32]; };

extern Place place;
extern unsigned char shared[];

int lane();
void block_barrier();
// Waits for the 32 lanes of the warp, and gives what each of them offered.
const Offer* exchange(const void* offer, size_t size);
// Ends the launch with an error.
[[noreturn]] void fault(const char* why);
// Faults unless the bytes are aligned, and lie in the dynamic shared memory or in an operand that allows it.
void check(const void* address, size_t size, bool writing);
void check_shared(const void* address, size_t size);

// The destination holds NaNs from the start of a copy until its thread has waited for it.
void start_copy(void* to, const void* from, size_t size);
void commit_copies();
void wait_for_copies(size_t pending);

}  // namespace machine
