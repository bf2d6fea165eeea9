// Runs a GPU grid on the host: one block at a time, one fiber for each thread.
//
// A wave runs as far as it can before the next one starts, and the order of waves alternates from block to block,
// so a missing barrier changes results. It says nothing about speed, races between blocks, or memory ordering.
#pragma once

#include <cstdint>
#include <functional>

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx, blockDim;

namespace emulator {

constexpr int kWave = EMULATED_WAVE;

struct Message {
  uint32_t words[6];
  const char* address;
};

// Every lane of the wave posts a message and gets all of them, indexed by lane.
const Message* exchange(const Message& mine);
void block_barrier();
char* dynamic_shared();

// The destination holds NaN until the thread waits.
void start_copy(char* to, const char* from, bool valid);
void finish_copies();

// False if the launch is invalid, or if the lanes of a wave parted ways at a collective.
bool run_grid(unsigned blocks, unsigned threads, int shared_bytes, const std::function<void()>& kernel);

}  // namespace emulator
