// The ditfuse._cpu module: picks an instruction set and shares the tokens among threads.
#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "common/binding.h"
#include "cpu/kernels.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace py = pybind11;

namespace ditfuse {
namespace {

struct InstructionSet {
  std::string name;
  NormKernel* norm_modulate;
  RopeKernel* qk_norm_rope;
};

// Those that this processor can run, fastest first.
std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> found;
#ifdef DITFUSE_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
#ifdef DITFUSE_AVX512_BF16
    if (__builtin_cpu_supports("avx512bf16")) {
      found.push_back({"avx512_bf16", avx512_bf16::norm_modulate, avx512_bf16::qk_norm_rope});
    }
#endif
    found.push_back({"avx512", avx512::norm_modulate, avx512::qk_norm_rope});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back({"avx2", avx2::norm_modulate, avx2::qk_norm_rope});
  }
#endif
  found.push_back({"portable", portable::norm_modulate, portable::qk_norm_rope});
  return found;
}

const std::vector<InstructionSet> kInstructionSets = detect();

// Faulting in a new output 4 KiB at a time costs more than the kernel that fills it. Like NumPy, ask for huge pages.
void prefer_huge_pages(const View& out) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  uintptr_t extent = 0;
  for (int axis = 0; axis < 4; ++axis) extent += (out.size[axis] - 1) * out.stride[axis];
  const uintptr_t filled = out.size[0] * out.size[1] * out.size[2] * out.size[3] * (out.dtype == DType::f32 ? 4 : 2);
  if (extent > filled) return;  // A huge page would commit the gaps of a sparse view too.
  const auto start = reinterpret_cast<uintptr_t>(out.data);
  const uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage,
                  last = (start + extent) / kHugePage * kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

template <class Args>
void share_out(void (*kernel)(const Args&, Share), const Args& args, int64_t tokens, int64_t width, int scratch_rows,
               int max_threads) {
  constexpr int64_t kElementsPerThread = 32768, kFloatsPerLine = 16;
  const int threads =
      std::max<int64_t>(1, std::min<int64_t>({max_threads, tokens, tokens * width / kElementsPerThread}));
  // The extra line keeps rows of a power-of-two width from landing on the same cache sets.
  const int64_t pitch = (width / kFloatsPerLine + 2) * kFloatsPerLine, per_thread = scratch_rows * pitch;
  const std::unique_ptr<float[]> memory(new float[threads * per_thread + kFloatsPerLine]);
  float* scratch = memory.get() + -reinterpret_cast<uintptr_t>(memory.get()) / sizeof(float) % kFloatsPerLine;
  const py::gil_scoped_release unlocked;
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int thread = 0; thread < threads; ++thread) {
    kernel(args, {tokens * thread / threads, tokens * (thread + 1) / threads, scratch + thread * per_thread, pitch});
  }
}

void norm_modulate(const py::tuple& fields, size_t instruction_set, int threads) {
  const NormArgs args = norm_args_from(fields);
  prefer_huge_pages(args.out);
  prefer_huge_pages(args.residual_out);
  share_out(kInstructionSets.at(instruction_set).norm_modulate, args, args.x.size[0] * args.x.size[1], args.x.size[2],
            kNormScratchRows, threads);
}

void qk_norm_rope(const py::tuple& fields, size_t instruction_set, int threads) {
  const RopeArgs args = rope_args_from(fields);
  prefer_huge_pages(args.q_out);
  prefer_huge_pages(args.k_out);
  const int64_t tokens = args.q.size[0] * std::max(args.q.size[1], args.k.size[1]);
  const int64_t width = std::max(args.q.size[2], args.k.size[2]) * args.q.size[3];
  share_out(kInstructionSets.at(instruction_set).qk_norm_rope, args, tokens, width, kRopeScratchRows, threads);
}

}  // namespace
}  // namespace ditfuse

PYBIND11_MODULE(_cpu, module) {
  py::list names;
  for (const auto& set : ditfuse::kInstructionSets) names.append(set.name);
  module.attr("instruction_sets") = py::tuple(names);
  module.def("norm_modulate", ditfuse::norm_modulate);
  module.def("qk_norm_rope", ditfuse::qk_norm_rope);
}
