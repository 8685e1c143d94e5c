// What a layer does between its matrix products, each in one launch where libtorch's operators take several.
//
// A kernel is a struct of 8-byte arguments, which is called for each of a number of items. Some lanes work on an item
// together, and each takes V values at a time. NVRTC compiles this for a GPU. The build also compiles it for the CPU,
// where an item has one lane, so that the tests run this very code.

using i64 = long long;

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__
DEVICE int lane() { return threadIdx.x; }
DEVICE int lanes() { return blockDim.x; }

// Combines a value from each lane. Their number is a power of two, and past a warp they have the block to themselves.
template <class Combine>
DEVICE float across_lanes(float value, Combine combine) {
  int width = min(lanes(), 32), first = threadIdx.y * width % 32;
  for (int step = width / 2; step > 0; step /= 2)
    value = combine(value, __shfl_xor_sync(~0u >> (32 - width) << first, value, step));
  if (lanes() <= 32) return value;
  __shared__ float warps[32];
  __syncthreads();
  if (lane() % 32 == 0) warps[lane() / 32] = value;
  __syncthreads();
  value = warps[0];
  for (int warp = 1; warp < lanes() / 32; warp++) value = combine(value, warps[warp]);
  return value;
}
#else
#include <math.h>
#include <string.h>
#define DEVICE inline
DEVICE int lane() { return 0; }
DEVICE int lanes() { return 1; }

template <class Combine>
DEVICE float across_lanes(float value, Combine) { return value; }
#endif

DEVICE float sum_of_lanes(float value) { return across_lanes(value, [](float a, float b) { return a + b; }); }
DEVICE float max_of_lanes(float value) { return across_lanes(value, [](float a, float b) { return fmaxf(a, b); }); }

struct bf16 {
  unsigned short bits;

  bf16() = default;
  // To the nearest, and to the even one of two.
  DEVICE bf16(float value) {
    unsigned all;
    memcpy(&all, &value, 4);
    bits = value != value ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
  DEVICE operator float() const {
    unsigned all = unsigned(bits) << 16;
    float value;
    memcpy(&value, &all, 4);
    return value;
  }
};

template <class T, int V>
struct alignas(sizeof(T) * V) Vector {
  T at[V];
};

#define EACH(n) for (int n = 0; n < V; n++)
#define OWN(column, width) for (int column = lane() * V; column < (width); column += lanes() * V)

template <int V, class T>
DEVICE Vector<float, V> load(const T* from) {
  auto stored = *reinterpret_cast<const Vector<T, V>*>(from);
  Vector<float, V> values;
  EACH(n) values.at[n] = stored.at[n];
  return values;
}

template <int V, class T>
DEVICE void store(T* to, const Vector<float, V>& values) {
  Vector<T, V> stored;
  EACH(n) stored.at[n] = values.at[n];
  *reinterpret_cast<Vector<T, V>*>(to) = stored;
}

template <int V, class T>
DEVICE float inverse_rms(const T* x, int width, float epsilon) {
  float squares = 0;
  OWN(column, width) {
    auto values = load<V>(x + column);
    EACH(n) squares += values.at[n] * values.at[n];
  }
  return 1 / sqrtf(sum_of_lanes(squares) / width + epsilon);
}

// RMSNorm of a row. With `delta`, it adds `x` to that first, and normalises the sum.
template <class T, int V>
struct Norm {
  const T *x, *weight;
  T *delta, *normed;
  i64 width;
  double epsilon;

  DEVICE void operator()(i64 row) const {
    if (delta) OWN(column, width) {
      auto sum = load<V>(x + row * width + column), more = load<V>(delta + row * width + column);
      EACH(n) sum.at[n] += more.at[n];
      store(delta + row * width + column, sum);
    }
    const T* input = (delta ? delta : x) + row * width;
    float scale = inverse_rms<V>(input, width, epsilon);
    OWN(column, width) {
      auto values = load<V>(input + column), weights = load<V>(weight + column);
      EACH(n) values.at[n] *= scale * weights.at[n];
      store(normed + row * width + column, values);
    }
  }
};

// SwiGLU of a row.
template <class T, int V>
struct Gate {
  const T* gate_up;
  T* gated;
  i64 width;

  DEVICE void operator()(i64 row) const {
    OWN(column, width) {
      auto gates = load<V>(gate_up + 2 * row * width + column), ups = load<V>(gate_up + (2 * row + 1) * width + column);
      EACH(n) ups.at[n] *= gates.at[n] / (1 + expf(-gates.at[n]));
      store(gated + row * width + column, ups);
    }
  }
};

template <class T, int V>
struct GateBack {
  const T *gate_up, *upstream;
  T* gradient;
  i64 width;

  DEVICE void operator()(i64 row) const {
    OWN(column, width) {
      i64 at = 2 * row * width + column;
      auto gates = load<V>(gate_up + at), ups = load<V>(gate_up + at + width);
      auto by_gates = load<V>(upstream + row * width + column), by_ups = by_gates;
      EACH(n) {
        float gate = gates.at[n], sigmoid = 1 / (1 + expf(-gate));
        by_gates.at[n] *= ups.at[n] * sigmoid * (1 + gate * (1 - sigmoid));
        by_ups.at[n] *= gate * sigmoid;
      }
      store(gradient + at, by_gates);
      store(gradient + at + width, by_ups);
    }
  }
};

// Where each row stands among those that were gathered for attention: at `all[starts[row]..starts[row + 1]]`.
struct Places {
  const i64 *starts, *all;
};

// Where a head is among gathered rows, when the `sharing` heads that have the same keys are rows of one head.
DEVICE i64 folded(i64 place, int head, int heads, int sharing) {
  return place * heads + head % sharing * (heads / sharing) + head / sharing;
}

// Each token's projections to queries, keys and values, and how its queries and keys are normalised and rotated.
template <class T>
struct Heads {
  const T *projected, *query_norm, *key_norm, *cos, *signed_sin;
  i64 heads, kv_heads, width;
  double epsilon;

  DEVICE int count() const { return heads + 2 * kv_heads; }
  DEVICE bool is_value(int head) const { return head >= heads + kv_heads; }
  DEVICE const T* norm(int head) const { return head < heads ? query_norm : is_value(head) ? nullptr : key_norm; }
  DEVICE int opposite(int column) const { return column < width / 2 ? column + width / 2 : column - width / 2; }
};

// QK-norm and RoPE of a head. With `slots`, keys and values go into the KV cache, and queries go folded to `places`.
template <class T, int V>
struct Rotate : Heads<T> {
  T *queries, *keys, *values;
  const i64* slots;
  Places places;

  DEVICE void operator()(i64 item) const {
    int heads = this->heads, kv_heads = this->kv_heads, width = this->width;
    i64 row = item / this->count(), slot = slots ? slots[row] : row;
    int head = item - row * this->count();
    if (this->is_value(head) && !slots) return;
    const T *x = this->projected + item * width, *norm = this->norm(head);
    float scale = norm ? inverse_rms<V>(x, width, this->epsilon) : 1;
    OWN(column, width) {
      auto own = load<V>(x + column);
      if (!this->is_value(head)) {
        auto other = load<V>(x + this->opposite(column));
        if (norm) {
          auto weights = load<V>(norm + column), others = load<V>(norm + this->opposite(column));
          EACH(n) own.at[n] *= scale * weights.at[n], other.at[n] *= scale * others.at[n];
        }
        auto cos = load<V>(this->cos + row * width + column), sin = load<V>(this->signed_sin + row * width + column);
        EACH(n) own.at[n] = own.at[n] * cos.at[n] + other.at[n] * sin.at[n];
      }
      if (head >= heads) {
        store((this->is_value(head) ? values : keys) + (slot * kv_heads + (head - heads) % kv_heads) * width + column, own);
      } else if (!slots) {
        store(queries + (row * heads + head) * width + column, own);
      } else for (i64 at = places.starts[row]; at < places.starts[row + 1]; at++) {
        store(queries + folded(places.all[at], head, heads, heads / kv_heads) * width + column, own);
      }
    }
  }
};

// Back through `Rotate`, for a token's queries, its keys or its values. Each token has its own gradients of the two norms,
// unless there is no room for them.
template <class T, int V>
struct RotateBack : Heads<T> {
  const T* upstream[3];
  T* by_projected;
  float* by_norms;

  DEVICE Vector<float, V> unrotated(const T* by_head, i64 row, int column) const {
    auto own = load<V>(by_head + column), other = load<V>(by_head + this->opposite(column));
    auto cos = load<V>(this->cos + row * this->width + column), sin = load<V>(this->signed_sin + row * this->width + column);
    EACH(n) own.at[n] = own.at[n] * cos.at[n] - other.at[n] * sin.at[n];
    return own;
  }

  DEVICE void operator()(i64 item) const {
    i64 row = item / 3;
    int part = item % 3, width = this->width, count = part ? this->kv_heads : this->heads;
    int first = part ? this->heads + (part - 1) * count : 0;
    const T *norm = this->norm(first), *by_heads = part == 0 ? upstream[0] : part == 1 ? upstream[1] : upstream[2];
    for (int head = 0; head < count; head++) {
      i64 at = (row * this->count() + first + head) * width;
      const T *x = this->projected + at, *by_head = by_heads + (row * count + head) * width;
      float scale = norm ? inverse_rms<V>(x, width, this->epsilon) : 1, along_x = 0;
      if (norm) {
        OWN(column, width) {
          auto by_normed = unrotated(by_head, row, column), values = load<V>(x + column), weights = load<V>(norm + column);
          EACH(n) along_x += by_normed.at[n] * weights.at[n] * values.at[n];
          if (!by_norms) continue;
          float* by_norm = by_norms + (2 * row + part) * width + column;
          auto sums = head ? load<V>(by_norm) : Vector<float, V>{};
          EACH(n) sums.at[n] += by_normed.at[n] * values.at[n] * scale;
          store(by_norm, sums);
        }
        along_x = sum_of_lanes(along_x) * scale * scale / width;
      }
      OWN(column, width) {
        auto by_x = part == 2 ? load<V>(by_head + column) : unrotated(by_head, row, column);
        if (norm) {
          auto values = load<V>(x + column), weights = load<V>(norm + column);
          EACH(n) by_x.at[n] = (by_x.at[n] * weights.at[n] - values.at[n] * along_x) * scale;
        }
        store(by_projected + at + column, by_x);
      }
    }
  }
};

// Merges a head's attention over several sets of keys, weighing each by its log-sum. Log-sums are `[heads, rows]`.
// It goes on from what `merged` holds, if there are `earlier` log-sums.
template <class T, int V>
struct Merge {
  const T* outputs;
  const float *log_sums, *earlier;
  Places places;
  T* merged;
  float* merged_log_sums;
  i64 rows, results, heads, sharing, width;

  DEVICE void operator()(i64 item) const {
    i64 row = item / heads, first = places.starts[row], end = places.starts[row + 1];
    int head = item - row * heads, fold = sharing;
    const float* own = log_sums + head / fold * results * fold + head % fold;
    // Finite, so that a row that is in no set comes out as 0.
    float before = earlier ? earlier[head * rows + row] : -1e30f, largest = before;
    for (i64 at = first; at < end; at++) largest = fmaxf(largest, own[places.all[at] * fold]);
    float kept = expf(before - largest), total = kept;
    for (i64 at = first; at < end; at++) total += expf(own[places.all[at] * fold] - largest);
    OWN(column, width) {
      auto sum = earlier ? load<V>(merged + item * width + column) : Vector<float, V>{};
      EACH(n) sum.at[n] *= kept / total;
      for (i64 at = first; at < end; at++) {
        auto values = load<V>(outputs + folded(places.all[at], head, heads, fold) * width + column);
        float weight = expf(own[places.all[at] * fold] - largest) / total;
        EACH(n) sum.at[n] += weight * values.at[n];
      }
      store(merged + item * width + column, sum);
    }
    if (lane() == 0) merged_log_sums[head * rows + row] = largest + logf(total);
  }
};

// Adds to a row of `sums` what stands at its places, in a fixed order, and rounds once.
template <class T, int V>
struct AddGathered {
  const T* gathered;
  Places places;
  T* sums;
  i64 width;

  DEVICE void operator()(i64 row) const {
    i64 first = places.starts[row], end = places.starts[row + 1];
    if (first < end) OWN(column, width) {
      auto sum = load<V>(sums + row * width + column);
      for (i64 at = first; at < end; at++) {
        auto values = load<V>(gathered + places.all[at] * width + column);
        EACH(n) sum.at[n] += values.at[n];
      }
      store(sums + row * width + column, sum);
    }
  }
};

// A row's probabilities, in its own type or in single precision, with their log-sum and entropy.
template <class T, int V>
struct Softmax {
  const T* logits;
  T* rounded;
  float *exact, *log_sums, *entropies;
  i64 width;
  double inverse_temperature;

  // The sums of weights, and of weights times their logarithms, when weights are taken relative to `largest`.
  struct Sums {
    float largest = -1e30f, weights = 0, weighted = 0;

    DEVICE void rebase(float larger, float scale) {
      float shift = (largest - larger) * scale, factor = expf(shift);
      weighted = factor * (weighted + shift * weights), weights *= factor, largest = larger;
    }
  };

  DEVICE void operator()(i64 row) const {
    float scale = inverse_temperature;
    Sums sums;
    OWN(column, width) {
      auto values = load<V>(logits + row * width + column);
      float largest = sums.largest;
      EACH(n) largest = fmaxf(largest, values.at[n]);
      if (largest > sums.largest) sums.rebase(largest, scale);
      EACH(n) {
        // A masked logit is minus infinity, and its weight 0.
        float logarithm = (values.at[n] - largest) * scale, weight = expf(logarithm);
        sums.weights += weight, sums.weighted += weight * fmaxf(logarithm, -1e30f);
      }
    }
    sums.rebase(max_of_lanes(sums.largest), scale);
    float total = sum_of_lanes(sums.weights), weighted = sum_of_lanes(sums.weighted), share = 1 / total;
    if (lane() == 0) {
      log_sums[row] = sums.largest * scale + logf(total);
      entropies[row] = logf(total) - weighted * share;
    }
    OWN(column, width) {
      auto values = load<V>(logits + row * width + column);
      EACH(n) values.at[n] = expf((values.at[n] - sums.largest) * scale) * share;
      exact ? store(exact + row * width + column, values) : store(rounded + row * width + column, values);
    }
  }
};

#define KERNELS(X) X(Norm) X(Gate) X(GateBack) X(Rotate) X(RotateBack) X(Merge) X(AddGathered) X(Softmax)

#ifdef __CUDACC__
// ELEMENT and VECTOR are defined when it is compiled.
#define ENTRY(name)                                                                                           \
  extern "C" __global__ __launch_bounds__(1024) void run_##name(name<ELEMENT, VECTOR> kernel, i64 items) { \
    i64 item = i64(blockIdx.x) * blockDim.y + threadIdx.y;                                                    \
    if (item < items) kernel(item);                                                                           \
  }
KERNELS(ENTRY)
#else
template <class Kernel>
bool run(const void* arguments, size_t bytes, i64 items) {
  Kernel kernel;
  if (bytes != sizeof kernel) return false;
  memcpy(&kernel, arguments, bytes);
  for (i64 item = 0; item < items; item++) kernel(item);
  return true;
}

// Returns whether there is such a kernel, with so many bytes of arguments.
extern "C" bool rubrium_run_fused(const char* wanted, bool is_bf16, bool is_wide, const void* arguments, size_t bytes,
                                  i64 items) {
#define ENTRY(name)                                                              \
  if (!strcmp(wanted, #name))                                                    \
    return (is_bf16 ? is_wide ? run<name<bf16, 8>> : run<name<bf16, 1>>          \
                    : is_wide ? run<name<float, 8>> : run<name<float, 1>>)(arguments, bytes, items);
  KERNELS(ENTRY)
  return false;
}
#endif
