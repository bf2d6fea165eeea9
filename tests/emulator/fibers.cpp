#include "fibers.h"

#include <array>
#include <cstring>
#include <memory>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif

Index threadIdx, blockIdx, blockDim;

// Saves the x86-64 callee-saved registers and changes stacks. swapcontext makes a system call, and is 30 times slower.
extern "C" void emulator_switch(void** save, void* resume);
asm(R"(
  .pushsection .text
  .hidden emulator_switch
  .globl emulator_switch
emulator_switch:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");

namespace emulator {
namespace {

constexpr size_t kStackBytes = 256 * 1024, kMaxThreads = 1024;

enum class Stop { wave, block, done };

struct Copy {
  char* to;
  std::array<char, 16> bytes;
};

struct Fiber {
  std::unique_ptr<char[]> stack;
  void* saved = nullptr;
  Stop stop = Stop::done;
  std::vector<Copy> copies;
};

Fiber fibers[kMaxThreads];
void* scheduler;
const void* scheduler_stack;
size_t scheduler_stack_bytes;
const std::function<void()>* body;
char* shared;
// Two sets, because the first lane posts again before the last has read.
Message posted[2][kWave];
int round;

void pause(Stop why) {
  Fiber& self = fibers[threadIdx.x];
  self.stop = why;
  __sanitizer_start_switch_fiber(nullptr, scheduler_stack, scheduler_stack_bytes);
  emulator_switch(&self.saved, scheduler);
  __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_stack_bytes);
}

void fiber_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_stack_bytes);
  while (true) {
    (*body)();
    pause(Stop::done);
  }
}

void restart(Fiber& fiber) {
  fiber.stack.reset(new char[kStackBytes]);
  // Six registers to pop, the address to return to, and a slot that aligns the stack as a call would.
  void** top = reinterpret_cast<void**>(fiber.stack.get() + kStackBytes) - 8;
  top[6] = reinterpret_cast<void*>(fiber_main);
  fiber.saved = top;
}

Stop resume(unsigned thread) {
  threadIdx.x = thread;
  __sanitizer_start_switch_fiber(nullptr, fibers[thread].stack.get(), kStackBytes);
  emulator_switch(&scheduler, fibers[thread].saved);
  __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
  return fibers[thread].stop;
}

bool run_block() {
  const unsigned waves = blockDim.x / kWave;
  for (unsigned finished = 0; finished < waves;) {
    finished = 0;
    for (unsigned i = 0; i < waves; ++i) {
      const unsigned first = (blockIdx.x % 2 ? waves - 1 - i : i) * kWave;
      Stop stop;
      do {
        round ^= 1;
        stop = resume(first);
        for (unsigned lane = 1; lane < kWave; ++lane) {
          if (resume(first + lane) != stop) return false;
        }
      } while (stop == Stop::wave);
      finished += stop == Stop::done;
    }
    if (finished && finished < waves) return false;  // Some waves wait at a barrier that others will never reach.
  }
  return true;
}

}  // namespace

const Message* exchange(const Message& mine) {
  Message* all = posted[round];
  all[threadIdx.x % kWave] = mine;
  pause(Stop::wave);
  return all;
}

void block_barrier() { pause(Stop::block); }

char* dynamic_shared() { return shared; }

void start_copy(char* to, const char* from, bool valid) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 16) __builtin_trap();
  Copy copy = {to, {}};
  if (valid) memcpy(copy.bytes.data(), from, 16);
  fibers[threadIdx.x].copies.push_back(copy);
  memset(to, 0xff, 16);
}

void finish_copies() {
  for (const Copy& copy : fibers[threadIdx.x].copies) memcpy(copy.to, copy.bytes.data(), 16);
  fibers[threadIdx.x].copies.clear();
}

bool run_grid(unsigned blocks, unsigned threads, int shared_bytes, const std::function<void()>& kernel) {
  if (!blocks || !threads || threads > kMaxThreads || threads % kWave || shared_bytes > 64 * 1024) return false;
  for (unsigned thread = 0; thread < threads; ++thread) {
    if (!fibers[thread].saved || fibers[thread].stop != Stop::done) restart(fibers[thread]);
  }
  body = &kernel, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    std::vector<char> memory(shared_bytes, '\xff');
    shared = memory.data();
    for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].copies.clear();
    if (!run_block()) return false;
  }
  return true;
}

}  // namespace emulator
