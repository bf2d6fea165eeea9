#include "fibers.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <vector>

#include "async.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif

dim3 threadIdx, blockIdx, blockDim;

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

constexpr int kMaxSharedBytes = kWave == 64 ? 64 * 1024 : 227 * 1024;

// Why a fiber is not running: it can go on, it polls for something, it waits for its wave, or it has returned.
enum class Stop { ready, polling, wave, done };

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
unsigned current, threads;
std::vector<char> shared;
// Two sets for each wave, because the first lane posts again before the last has read.
Message posted[kMaxThreads / kWave][2][kWave];
int rounds[kMaxThreads / kWave];
bool progressed;
const char* fault;
dim3 last_block;

struct NamedBarrier {
  int arrived, generation;
} named[16];

void pause(Stop why) {
  Fiber& self = fibers[current];
  progressed |= why != Stop::polling;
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

void resume(unsigned thread) {
  current = thread, threadIdx = {thread % blockDim.x, thread / blockDim.x, 0};
  __sanitizer_start_switch_fiber(nullptr, fibers[thread].stack.get(), kStackBytes);
  emulator_switch(&scheduler, fibers[thread].saved);
  __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
}

// Until one of its lanes has to wait for another wave, or gives way to one.
void run_wave(unsigned wave) {
  const unsigned first = wave * kWave, end = std::min(first + kWave, threads);
  while (!fault) {
    unsigned waiting = 0, gone = 0;
    for (unsigned thread = first; thread < end && !fault; ++thread) {
      if (fibers[thread].stop == Stop::ready || fibers[thread].stop == Stop::polling) resume(thread);
      waiting += fibers[thread].stop == Stop::wave, gone += fibers[thread].stop == Stop::done;
    }
    if (!waiting || waiting + gone < end - first) return;
    for (unsigned thread = first; thread < first + kWave; ++thread) {
      // Half of a wave of 64 may have left, but not a part of 32 lanes.
      const bool present = thread < end && fibers[thread].stop == Stop::wave;
      if (thread < end && thread % 32 && present != (fibers[thread - 1].stop == Stop::ready))
        fault = "some lanes left before a shuffle";
      if (present) fibers[thread].stop = Stop::ready;
      if (!present) memset(&posted[wave][rounds[wave]][thread - first], 0xff, sizeof(Message));
    }
    rounds[wave] ^= 1;
  }
}

void run_block(bool backwards) {
  const unsigned waves = (threads + kWave - 1) / kWave;
  const auto is_done = [](const Fiber& fiber) { return fiber.stop == Stop::done; };
  for (unsigned thread = 0; thread < threads; ++thread)
    fibers[thread].stop = Stop::ready, fibers[thread].copies.clear();
  memset(named, 0, sizeof named);
  while (!fault && !std::all_of(fibers, fibers + threads, is_done)) {
    progressed = false;
    for (unsigned i = 0; i < waves; ++i) run_wave(backwards ? waves - 1 - i : i);
    if (!progressed && !fault) fault = "deadlock: threads wait for something that will never happen";
  }
  for (const NamedBarrier& barrier : named) {
    if (barrier.arrived && !fault) fault = "a barrier was left half full";
  }
}

}  // namespace

unsigned thread() { return current; }

const Message* exchange(const Message& mine) {
  Message* all = posted[current / kWave][rounds[current / kWave]];
  all[current % kWave] = mine;
  pause(Stop::wave);
  return all;
}

void wait_until(const std::function<bool()>& condition) {
  while (!condition()) pause(Stop::polling);
  progressed = true;
}

void give_way() { pause(Stop::ready); }

void fail(const char* why) {
  fault = why;
  while (true) pause(Stop::polling);
}

void named_barrier(int name, int expected, bool wait) {
  NamedBarrier& barrier = named[name];
  const int generation = barrier.generation;
  if (++barrier.arrived == expected) barrier = {0, generation + 1};
  if (!wait) return;
  give_way();  // Even the last to arrive, so that the waves keep their order.
  wait_until([&] { return barrier.generation != generation; });
}

void block_barrier() { named_barrier(0, threads, true); }

char* dynamic_shared() { return shared.data(); }
int dynamic_shared_bytes() { return shared.size(); }

void start_copy(char* to, const char* from, bool valid) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 16) fail("a misaligned copy");
  Copy copy = {to, {}};
  if (valid) memcpy(copy.bytes.data(), from, 16);
  fibers[current].copies.push_back(copy);
  memset(to, 0xff, 16);
}

void finish_copies() {
  for (const Copy& copy : fibers[current].copies) memcpy(copy.to, copy.bytes.data(), 16);
  fibers[current].copies.clear();
}

const char* run_grid(dim3 blocks, dim3 block, int shared_bytes, const std::function<void()>& kernel) {
  threads = block.x * block.y;
  if (!blocks.x || !blocks.y || !blocks.z || blocks.y > 65535 || blocks.z > 65535 || !threads || block.z != 1 ||
      threads > kMaxThreads || threads % 32 || shared_bytes > kMaxSharedBytes) {
    return "invalid launch";
  }
  for (unsigned thread = 0; thread < threads; ++thread) {
    if (!fibers[thread].saved || fibers[thread].stop != Stop::done) restart(fibers[thread]);
  }
  body = &kernel, blockDim = last_block = block, fault = nullptr;
  for (uint64_t i = 0; i < uint64_t{blocks.x} * blocks.y * blocks.z && !fault; ++i) {
    blockIdx = {unsigned(i % blocks.x), unsigned(i / blocks.x % blocks.y), unsigned(i / blocks.x / blocks.y)};
    shared = std::vector<char>(shared_bytes, '\xff');
    async::begin_block();
    run_block(i % 2);
    if (!fault) fault = async::unfinished();
  }
  return fault;
}

}  // namespace emulator

// For tests: only the specialised row kernels have blocks 32 threads wide.
extern "C" __attribute__((visibility("default"))) unsigned last_block_width() { return emulator::last_block.x; }
