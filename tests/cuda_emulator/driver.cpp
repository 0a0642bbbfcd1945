// A libcuda whose device is this processor. A "cubin" is the path of a library that g++ built of the source.
// It is compiled against NVIDIA's cuda.h, so its symbols, signatures and constants are the real driver's.
//
// Threads are fibers. A warp runs alone until the block's next barrier, and every other launch of a kernel
// takes warps, lanes and blocks in reverse, so a missing barrier shows as a wrong or an unrepeatable result.
#undef _FORTIFY_SOURCE  // which forbids a longjmp to another stack
#include <cuda.h>
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "machine.h"

struct CUctx_st {};
struct CUfunc_st {
  void (*run)(void**);
  unsigned most_threads, shared_allowed = 48 * 1024, launches = 0;
};

namespace machine {

constexpr size_t most_shared = 227 * 1024, stack_size = 256 * 1024;
Place place;
alignas(128) unsigned char shared[most_shared];

enum State { running, at_exchange, at_barrier, done };
struct Copy { void* to; Offer data; };
struct Fiber {
  jmp_buf jump;
  State state;
  unsigned exchanges;
  std::deque<std::vector<Copy>> groups;  // the last one is open
};
struct Operand { uintptr_t begin, end; bool writable; };

static std::deque<Fiber> fibers;
static jmp_buf scheduler;
static unsigned current, shared_size;
static Offer offers[2][1024];
static std::vector<Operand> operands;
static CUfunction function;
static void** parameters;
static std::string complaint;
static bool reversed, faulted;

static void pause(State state) {
  fibers[current].state = state;
  if (!_setjmp(fibers[current].jump)) _longjmp(scheduler, 1);
}

static void fiber_main() {
  for (;;) {
    pause(done);
    function->run(parameters);
  }
}

static void add_fiber() {
  ucontext_t context;
  current = fibers.size();
  fibers.emplace_back();
  getcontext(&context);
  context.uc_stack = {.ss_sp = malloc(stack_size), .ss_size = stack_size};
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

static Dim unflatten(unsigned i, Dim size) { return {i % size.x, i / size.x % size.y, i / size.x / size.y}; }

static void resume(unsigned thread) {
  place.thread = unflatten(current = thread, place.threads);
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].jump, 1);
}

static void complain(const char* why) {
  if (!faulted) complaint = why;
  faulted = true;
}

static void run_warp(unsigned first, unsigned count) {
  for (unsigned exchanging = 32; exchanging && !faulted;) {
    exchanging = 0;
    for (unsigned i = 0; i < count; ++i) {
      const unsigned thread = first + (reversed ? count - 1 - i : i);
      if (fibers[thread].state != done) resume(thread);
      exchanging += fibers[thread].state == at_exchange;
    }
    if (exchanging % 32) complain("only a part of the warp reached a warp-wide instruction");
  }
}

static void run_block(unsigned threads) {
  memset(shared, 0xFF, shared_size);
  for (unsigned i = 0; i < threads; ++i) fibers[i].state = running, fibers[i].exchanges = 0, fibers[i].groups.assign(1, {});
  const unsigned warps = (threads + 31) / 32;
  for (unsigned waiting = threads; waiting && !faulted;) {
    for (unsigned i = 0; i < warps; ++i) {
      const unsigned first = 32 * (reversed ? warps - 1 - i : i);
      run_warp(first, std::min(32u, threads - first));
    }
    waiting = 0;
    for (unsigned i = 0; i < threads; ++i) waiting += fibers[i].state == at_barrier;
    if (waiting % threads) complain("only a part of the block reached a barrier");
  }
}

int lane() { return current % 32; }
void block_barrier() { pause(at_barrier); }

const Offer* exchange(const void* offer, size_t size) {
  Offer* const all = offers[fibers[current].exchanges++ % 2];  // a lane may be one exchange ahead of another
  memcpy(all + current, offer, size);
  pause(at_exchange);
  return all + current / 32 * 32;
}

void fault(const char* why) {
  complain(why);
  pause(done);
  __builtin_unreachable();
}

void check_shared(const void* address, size_t size) {
  if (uintptr_t(address) % size) fault("misaligned address");
  if (address < shared || (const unsigned char*)address + size > shared + shared_size) fault("illegal address");
}

void check(const void* address, size_t size, bool writing) {
  for (const Operand& operand : operands)
    if (operand.begin <= uintptr_t(address) && uintptr_t(address) + size <= operand.end &&
        uintptr_t(address) % size == 0 && (operand.writable || !writing))
      return;
  check_shared(address, size);
}

void start_copy(void* to, const void* from, size_t size) {
  Copy copy{to, {}};
  memcpy(&copy.data, from, size);
  memset(to, 0xFF, 16);
  fibers[current].groups.back().push_back(copy);
}

void commit_copies() { fibers[current].groups.emplace_back(); }

void wait_for_copies(size_t pending) {
  for (auto& groups = fibers[current].groups; groups.size() > pending + 1; groups.pop_front())
    for (const Copy& copy : groups.front()) memcpy(copy.to, &copy.data, 16);
}

}  // namespace machine

using namespace machine;

static CUctx_st primary;
static thread_local int context_depth;

static CUresult refuse(CUresult code, const char* why) { return complaint = why, code; }

extern "C" {

CUstream last_stream;
int last_overlapped;
int contexts_pushed() { return context_depth; }
void forget_operands() { operands.clear(); }
void add_operand(uintptr_t begin, size_t size, bool writable) { operands.push_back({begin, begin + size, writable}); }

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = complaint.c_str(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return ordinal ? refuse(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal") : (*device = 0, CUDA_SUCCESS);
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return *context = &primary, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) {
  return context == &primary ? (++context_depth, CUDA_SUCCESS) : refuse(CUDA_ERROR_INVALID_CONTEXT, "not a context");
}
CUresult cuCtxPopCurrent(CUcontext* context) { return --context_depth, *context = &primary, CUDA_SUCCESS; }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (!context_depth) return refuse(CUDA_ERROR_INVALID_CONTEXT, "no current context");
  *module = CUmodule(dlopen(static_cast<const char*>(image), RTLD_NOW));
  return *module ? CUDA_SUCCESS : refuse(CUDA_ERROR_INVALID_IMAGE, dlerror());
}

CUresult cuModuleGetFunction(CUfunction* found, CUmodule module, const char* name) {
  static std::map<void*, CUfunc_st> functions;
  void* const run = dlsym(module, (std::string("run_") + name).c_str());
  if (!run) return refuse(CUDA_ERROR_NOT_FOUND, "named symbol not found");
  const unsigned bound = *static_cast<unsigned*>(dlsym(module, (std::string("bound_") + name).c_str()));
  *found = &functions.try_emplace(run, CUfunc_st{reinterpret_cast<void (*)(void**)>(run), bound}).first->second;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction kernel, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || size_t(value) > most_shared)
    return refuse(CUDA_ERROR_INVALID_VALUE, "invalid argument");
  return kernel->shared_allowed = value, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction kernel, void** arguments, void** extra) {
  const auto [gx, gy, gz, bx, by, bz, shared_bytes, stream, attributes, attribute_count] = *launch;
  last_overlapped = attribute_count && attributes->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                    attributes->value.programmaticStreamSerializationAllowed;
  const unsigned threads = bx * by * bz, blocks = gx * gy * gz;
  if (!context_depth) return refuse(CUDA_ERROR_INVALID_CONTEXT, "no current context");
  if (extra || !blocks || gy > 65535 || gz > 65535 || threads > kernel->most_threads ||
      shared_bytes > kernel->shared_allowed)
    return refuse(CUDA_ERROR_INVALID_VALUE, "invalid argument");
  function = kernel, parameters = arguments, shared_size = shared_bytes, last_stream = stream;
  place.threads = {bx, by, bz}, place.blocks = {gx, gy, gz};
  reversed = kernel->launches++ % 2, faulted = false;
  while (fibers.size() < threads) add_fiber();
  for (unsigned i = 0; i < blocks && !faulted; ++i) {
    place.block = unflatten(reversed ? blocks - 1 - i : i, place.blocks);
    run_block(threads);
  }
  if (faulted) fibers.clear();  // some stand in the middle of the kernel
  return faulted ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

}  // extern "C"
