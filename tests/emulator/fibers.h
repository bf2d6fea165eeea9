// Runs a GPU grid on the host: one block at a time, one fiber for each thread.
//
// A wave runs as far as it can before the next one starts, and the order of waves alternates from block to block,
// so a missing barrier changes results. It says nothing about speed, races between blocks, or memory ordering.
#pragma once

#include <cstdint>
#include <functional>

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
extern dim3 threadIdx, blockIdx, blockDim;

namespace emulator {

constexpr int kWave = EMULATED_WAVE;

struct Message {
  uint32_t words[6];
  const char* address;
};

// This thread's number in its block.
unsigned thread();

// Every lane of the wave posts a message and gets all of them, indexed by lane. They go on in order, from lane 0.
const Message* exchange(const Message& mine);
void wait_until(const std::function<bool()>& condition);
// Lets the other waves run as far as they can.
void give_way();
// Ends the launch with this error.
[[noreturn]] void fail(const char* why);

void named_barrier(int name, int expected, bool wait);
void block_barrier();
char* dynamic_shared();
int dynamic_shared_bytes();

// The destination holds NaN until the thread waits.
void start_copy(char* to, const char* from, bool valid);
void finish_copies();

// What went wrong, or null.
const char* run_grid(dim3 blocks, dim3 threads, int shared_bytes, const std::function<void()>& kernel);

}  // namespace emulator
