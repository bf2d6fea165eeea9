// What Python hands to a kernel. Python has checked shapes, dtypes and overlap; every last stride is 1.
#pragma once

#include <cstdint>

namespace ditfuse {

// The order is that of DTYPE_CODES in ops/_native.py.
enum class DType : int { f32, f16, bf16, i32, i64 };

// A tensor of up to four axes, or none when data is null. Strides are in bytes, and 0 along an axis of size 1.
struct View {
  char* data = nullptr;
  DType dtype = DType::f32;
  int64_t size[4] = {1, 1, 1, 1};
  int64_t stride[4] = {0, 0, 0, 0};
};

// residual_out = residual + gate * x;  out = (norm(residual_out, or else x) * weight + bias) * (1 + scale) + shift
struct NormArgs {
  View x, residual;         // [B, S, C]
  View gate, scale, shift;  // [B|1, G, C]
  View weight, bias;        // [C]
  View index;               // [B|1, S]
  View out, residual_out;   // [B, S, C]; without out, nothing is normed
  float eps;
  bool rms;
};

struct RopeArgs {
  View q, k;                // [B, S, H, D]; k may be absent
  View q_weight, k_weight;  // [D] or [H * D]
  View cos, sin;            // fp32 [B|1, S, R / 2]
  View q_out, k_out;
  float eps;
  bool interleaved;
};

// out = softmax(scale * q k^T + key_bias) v
struct AttentionArgs {
  View q, k, v;   // [B, S, H, D]
  View kv_lens;   // [B]
  View key_bias;  // fp32 [B|1, S_kv]
  View out, lse;  // lse is fp32 [B, H, S]
  float scale;
  bool causal;
};

}  // namespace ditfuse
