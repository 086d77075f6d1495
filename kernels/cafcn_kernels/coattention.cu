// out = sum_r w_r softmax(Q K_r^T + bias_r) V_r / sum_r w_r, in one launch.
//
// The problem is small, so the cost is latency. A warp owns 16 queries and TILE_CHANNELS channels, and
// reads its tensor-core operands straight from global memory. Warps with other channels recompute the
// same scores, which is cheaper than waiting for one another. The only barrier joins the TILE_SPLITS
// warps that share out the references.
//
// The compiler is given SIZE_P, SIZE_R, SIZE_M, SIZE_D, SIZE_C, IS_HALF and the TILE_ values.

#ifdef __CUDACC__  // The host emulation supplies its own twins of these.
#define DEVICE __device__ __forceinline__

#if IS_HALF
#define MMA_FORM "m16n8k16.row.col.f32.f16.f16.f32"
#else
#define MMA_FORM "m16n8k8.row.col.f32.tf32.tf32.f32"
#endif

DEVICE void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  asm volatile("mma.sync.aligned." MMA_FORM " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

DEVICE unsigned pack_halves(float low, float high) {
  unsigned packed;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

#if IS_HALF
using Element = unsigned short;  // Only the tensor cores read the bits, so no header is needed.
#else
using Element = unsigned;
#endif

DEVICE constexpr int smaller(int a, int b) { return a < b ? a : b; }
DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

constexpr int P = SIZE_P, R = SIZE_R, M = SIZE_M, D = SIZE_D, C = SIZE_C;
constexpr int THREADS = 32 * TILE_ROW_WARPS * TILE_SPLITS;
constexpr int PER_WORD = 4 / sizeof(Element);

// A dot product may take its terms in any order, so each lane reads 16 adjacent bytes of Q and of K.
constexpr int DEPTH = 4 * PER_WORD;
constexpr int DEPTH_STEPS = ceil_div(D, 4 * DEPTH);

// Scores are held for one chunk of keys at a time, in tiles of eight.
constexpr int TILES = smaller(ceil_div(M, 8), 8);
constexpr int CHUNKS = ceil_div(M, 8 * TILES);

// A lane reads WIDTH adjacent channels of V and feeds one to each of WIDTH products. It then ends up
// with 2 * WIDTH adjacent channels of the output, which is one store.
constexpr int WIDTH = smaller(TILE_CHANNELS / 8, 2 * PER_WORD);
constexpr int GROUPS = TILE_CHANNELS / (8 * WIDTH);

// As much of V as the registers can spare is requested before the softmax, to hide its latency.
constexpr int SPARE_REGISTERS = THREADS > 256 ? 16 : 64;
constexpr int EARLY_GROUPS = smaller(GROUPS, SPARE_REGISTERS / (2 * TILES * WIDTH / PER_WORD));

constexpr float LOWEST = -3.402823466e38f;
constexpr float LOG2_E = 1.442695041f;
// Keeps a probability times a weight out of FP16's subnormal range.
constexpr float GAIN = IS_HALF && (R > 1 || CHUNKS > 1) ? 1024.f : 1.f;

template <int N>
struct alignas(4 * N) Words {
  unsigned at[N];
};

template <int N>
struct alignas(8) Floats {
  float at[N];
};

using Queries = Words<4>[DEPTH_STEPS][2];
using Values = Words<WIDTH / PER_WORD>[TILES][2];
using Scores = float[TILES][4];  // In a tile: [query g or g + 8][key 2t or 2t + 1], for lane 4g + t.
using Sums = float[WIDTH][4];

// N elements of a row of LENGTH, and zeros past its end. The callers cover the row in steps of SPAN.
template <int N, int LENGTH, int SPAN, class T>
DEVICE Words<N * sizeof(T) / 4> load(const T* __restrict__ row, int column) {
  using Vector = Words<N * sizeof(T) / 4>;
  constexpr int per_word = 4 / sizeof(T);
  Vector vector = {};
  if constexpr (LENGTH % N == 0) {
    if (LENGTH % SPAN == 0 || column < LENGTH) vector = *reinterpret_cast<const Vector*>(row + column);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (column + i < LENGTH) vector.at[i / per_word] |= unsigned(row[column + i]) << 16 * (i % per_word);
  }
  return vector;
}

DEVICE void store(Element* __restrict__ row, int column, const Floats<2 * WIDTH>& values, float scale) {
  using Vector = Words<2 * WIDTH / PER_WORD>;
  Vector vector;
#pragma unroll
  for (int i = 0; i < 2 * WIDTH / PER_WORD; ++i)
    vector.at[i] = IS_HALF ? pack_halves(values.at[PER_WORD * i] * scale, values.at[PER_WORD * (i + 1) - 1] * scale)
                           : __float_as_uint(values.at[i] * scale);
  if constexpr (C % (2 * WIDTH) == 0) {
    if (C % TILE_CHANNELS == 0 || column < C) *reinterpret_cast<Vector*>(row + column) = vector;
  } else {
#pragma unroll
    for (int i = 0; i < 2 * WIDTH; ++i)
      if (column + i < C) row[column + i] = Element(vector.at[i / PER_WORD] >> 16 * (i % PER_WORD));
  }
}

// What TF32's 11 bits drop from an FP32 value.
DEVICE unsigned tf32_rest(unsigned x) {
  return __float_as_uint(__uint_as_float(x) - __uint_as_float(x & 0xffffe000u));
}

// c += a b. Three TF32 products recover nearly all of FP32's precision.
DEVICE void multiply_add(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  if constexpr (!IS_HALF) {
    mma(c, {tf32_rest(a[0]), tf32_rest(a[1]), tf32_rest(a[2]), tf32_rest(a[3])}, b);
    mma(c, a, {tf32_rest(b[0]), tf32_rest(b[1])});
  }
  mma(c, a, b);
}

DEVICE float from_lane(float x, int flip) { return __shfl_xor_sync(0xffffffffu, x, flip); }

// Keys past the end reread the last one and get no probability, which keeps the loads free of branches.
DEVICE int clamp_key(int tile_start, int offset) {
  return M % (8 * TILES) == 0 || tile_start + 8 <= M ? tile_start + offset : min(tile_start + offset, M - 1);
}

DEVICE void load_values(Values& values, const Element* __restrict__ v, int first_key, int channel, int lane) {
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
    for (int i = 0; i < 2; ++i)
      values[tile][i] = load<WIDTH, C, TILE_CHANNELS>(v + clamp_key(first_key + 8 * tile, lane % 4 * 2 + i) * C,
                                                      channel + lane / 4 * WIDTH);
}

DEVICE void score(Scores& scores, const Queries& queries, const Element* __restrict__ k,
                  const unsigned* __restrict__ bias, int first_key, int lane) {
  Words<2> offsets[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    offsets[tile] = load<2, M, 8 * TILES>(bias, first_key + 8 * tile + lane % 4 * 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[tile][i] = 0.f;
  }
#pragma unroll
  for (int step = 0; step < DEPTH_STEPS; ++step) {
    const Words<4>&top = queries[step][0], &bottom = queries[step][1];
    Words<4> keys[TILES];
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
      keys[tile] = load<DEPTH, D, 4 * DEPTH>(k + clamp_key(first_key + 8 * tile, lane / 4) * D,
                                             (4 * step + lane % 4) * DEPTH);
#pragma unroll
    for (int i = 0; i < 4; i += 2)
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile)
        multiply_add(scores[tile], {top.at[i], bottom.at[i], top.at[i + 1], bottom.at[i + 1]},
                     {keys[tile].at[i], keys[tile].at[i + 1]});
  }
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool real = M % (8 * TILES) == 0 || first_key + 8 * tile + lane % 4 * 2 + i % 2 < M;
      const float minus_infinity = __uint_as_float(0xff800000u);
      scores[tile][i] = real ? scores[tile][i] + __uint_as_float(offsets[tile].at[i % 2]) : minus_infinity;
    }
}

// The running softmax of one query. A finite first peak keeps a row of -inf free of NaN.
struct Softmax {
  float peak = LOWEST, total = 0.f;

  DEVICE float exponential(float logit) const { return fast_exp2((logit - peak) * LOG2_E); }

  // Takes in a chunk, and leaves its exponentials in place of its scores.
  DEVICE void absorb(Scores& scores, int row) {
    const float previous = peak;
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
      peak = fmaxf(peak, fmaxf(scores[tile][2 * row], scores[tile][2 * row + 1]));
    peak = fmaxf(peak, from_lane(peak, 1));
    peak = fmaxf(peak, from_lane(peak, 2));
    float sum = 0.f;
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      float &even = scores[tile][2 * row], &odd = scores[tile][2 * row + 1];
      even = exponential(even);
      odd = exponential(odd);
      sum += even + odd;
    }
    sum += from_lane(sum, 1);
    sum += from_lane(sum, 2);
    total = CHUNKS > 1 ? total * exponential(previous) + sum : sum;
  }

  // The peak adds 1 to the total, unless every key is masked and there is nothing to scale.
  DEVICE float scale(float share) const { return __fdividef(share, fmaxf(total, 1.f)); }
};

DEVICE unsigned value_pair(const Words<WIDTH / PER_WORD> (&rows)[2], int i) {
  return __byte_perm(rows[0].at[i / 2], rows[1].at[i / 2], i % 2 ? 0x7632 : 0x5410);
}

// sums += probabilities V. The scores already lie in the lanes that the next product wants them in.
DEVICE void accumulate(Sums& sums, const Scores& p, const Values& values) {
#pragma unroll
  for (int tile = 0; tile < TILES; tile += PER_WORD)
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const float(&now)[4] = p[tile];
      if constexpr (!IS_HALF) {
        multiply_add(sums[i],
                     {__float_as_uint(now[0]), __float_as_uint(now[2]), __float_as_uint(now[1]), __float_as_uint(now[3])},
                     {values[tile][0].at[i], values[tile][1].at[i]});
      } else if (tile + 1 < TILES) {
        const float(&next)[4] = p[tile + 1];
        multiply_add(sums[i],
                     {pack_halves(now[0], now[1]), pack_halves(now[2], now[3]), pack_halves(next[0], next[1]),
                      pack_halves(next[2], next[3])},
                     {value_pair(values[tile], i), value_pair(values[tile + 1], i)});
      } else {
        multiply_add(sums[i], {pack_halves(now[0], now[1]), pack_halves(now[2], now[3]), 0u, 0u},
                     {value_pair(values[tile], i), 0u});
      }
    }
}

// sums += share * softmax(Q K^T + bias) V, for one reference.
DEVICE void attend(Sums (&sums)[GROUPS], const Queries& queries, const Element* __restrict__ k,
                   const Element* __restrict__ v, const unsigned* __restrict__ bias, float share, int channel,
                   int lane) {
  Softmax softmax[2];
  Scores scores;
  // Long rows are scored twice. Their totals are then known in time, and all references share the sums.
  if constexpr (CHUNKS > 1) {
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      score(scores, queries, k, bias, 8 * TILES * chunk, lane);
      softmax[0].absorb(scores, 0);
      softmax[1].absorb(scores, 1);
    }
  }
#pragma unroll 1
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    const int first_key = 8 * TILES * chunk;
    Values values[GROUPS];
    score(scores, queries, k, bias, first_key, lane);
#pragma unroll
    for (int group = 0; group < EARLY_GROUPS; ++group)
      load_values(values[group], v, first_key, channel + 8 * WIDTH * group, lane);
    if constexpr (CHUNKS == 1) {
      softmax[0].absorb(scores, 0);
      softmax[1].absorb(scores, 1);
    }
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& p = scores[tile][i];
        p = (CHUNKS > 1 ? softmax[i / 2].exponential(p) : p) * softmax[i / 2].scale(share);
      }
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      if (group >= EARLY_GROUPS) load_values(values[group], v, first_key, channel + 8 * WIDTH * group, lane);
      accumulate(sums[group], scores, values[group]);
    }
  }
}

DEVICE float total_weight(const float* __restrict__ weights, int lane) {
  float total = 0.f;
#pragma unroll
  for (int first = 0; first < R; first += 32) total += first + lane < R ? weights[first + lane] : 0.f;
#pragma unroll
  for (int flip = 16; flip > 0; flip /= 2) total += from_lane(total, flip);
  return total;
}

// Bit i of `batched` is set where input i has a batch of its own.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    coattention(const Element* __restrict__ q, const Element* __restrict__ k, const Element* __restrict__ v,
                const unsigned* __restrict__ bias, const float* __restrict__ weights, Element* __restrict__ out,
                unsigned batched) {
  const unsigned long long picture = blockIdx.z;
  q += (batched & 1 ? picture : 0) * (P * D);
  k += (batched & 2 ? picture : 0) * (R * M * D);
  v += (batched & 4 ? picture : 0) * (R * M * C);
  bias += (batched & 8 ? picture : 0) * (R * M);
  weights += (batched & 16 ? picture : 0) * R;
  out += picture * (P * C);

  const int lane = threadIdx.x % 32;
  const int row_warp = TILE_ROW_WARPS > 1 ? threadIdx.x / 32 % TILE_ROW_WARPS : 0;
  const int split = TILE_SPLITS > 1 ? threadIdx.x / (32 * TILE_ROW_WARPS) : 0;
  const int query = (blockIdx.y * TILE_ROW_WARPS + row_warp) * 16 + lane / 4;
  const int channel = blockIdx.x * TILE_CHANNELS;

  Queries queries;
#pragma unroll
  for (int step = 0; step < DEPTH_STEPS; ++step)
#pragma unroll
    for (int row = 0; row < 2; ++row)
      queries[step][row] =
          load<DEPTH, D, 4 * DEPTH>(q + min(query + 8 * row, P - 1) * D, (4 * step + lane % 4) * DEPTH);

  float weight = weights[split];
  const float unit = R > 1 ? __fdividef(GAIN, fmaxf(total_weight(weights, lane), 1e-30f)) : 0.f;
  Sums sums[GROUPS] = {};
  bool keep = true;
  if constexpr (R == TILE_SPLITS) {
    // A branch would make every load wait for the weight. Work regardless, and drop the result.
    attend(sums, queries, k + split * (M * D), v + split * (M * C), bias + split * M,
           R > 1 ? weight * unit : GAIN, channel, lane);
    keep = weight != 0.f;
  } else {
#pragma unroll 1
    for (int r = split; r < R; r += TILE_SPLITS) {
      const float next = weights[min(r + TILE_SPLITS, R - 1)];
      if (weight != 0.f)
        attend(sums, queries, k + r * (M * D), v + r * (M * C), bias + r * M, weight * unit, channel, lane);
      weight = next;
    }
  }

  // A piece is a lane's adjacent channels of one query.
  using Piece = Floats<2 * WIDTH>;
  const auto own_piece = [&](int index) {
    Piece piece;
#pragma unroll
    for (int i = 0; i < 2 * WIDTH; ++i)
      piece.at[i] = keep ? sums[index / 2][i % WIDTH][index % 2 * 2 + i / WIDTH] : 0.f;
    return piece;
  };
  const auto write = [&](int index, const Piece& piece) {
    const int row = query + index % 2 * 8;
    if (P % (16 * TILE_ROW_WARPS) == 0 || row < P)
      store(out + row * C, channel + (index / 2 * 8 + lane % 4 * 2) * WIDTH, piece, 1.f / GAIN);
  };

  if constexpr (TILE_SPLITS == 1) {
#pragma unroll
    for (int index = 0; index < 2 * GROUPS; ++index) write(index, own_piece(index));
  } else {
    // Lanes are innermost, so no two share a bank.
    __shared__ Floats<2> partial[TILE_ROW_WARPS][TILE_SPLITS][2 * GROUPS][WIDTH][32];
#pragma unroll
    for (int index = 0; index < 2 * GROUPS; ++index) {
      const Piece piece = own_piece(index);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i)
        partial[row_warp][split][index][i][lane] = {{piece.at[2 * i], piece.at[2 * i + 1]}};
    }
    __syncthreads();
    for (int index = split; index < 2 * GROUPS; index += TILE_SPLITS) {
      Piece piece = {};
#pragma unroll
      for (int other = 0; other < TILE_SPLITS; ++other)
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
          const Floats<2> pair = partial[row_warp][other][index][i][lane];
          piece.at[2 * i] += pair.at[0];
          piece.at[2 * i + 1] += pair.at[1];
        }
      write(index, piece);
    }
  }
}
