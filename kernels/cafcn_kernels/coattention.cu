// out = sum_r w_r softmax(Q K_r^T + bias_r) V_r / sum_r w_r, in one launch.
//
// The problem is small, so the cost is latency. A warp owns 16 queries and TILE_CHANNELS channels, and
// reads its tensor-core operands straight from global memory. Warps with other channels recompute the
// same scores, which is cheaper than waiting for one another. Barriers only join those that share out
// the references: the TILE_SPLITS warps of a block, and then the TILE_BLOCKS blocks of a cluster.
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

// Plain loads would be marked read-only, and those the compiler moves past issue_loads.
DEVICE void load_words(unsigned (&w)[1], const void* from) {
  asm volatile("ld.global.b32 %0, [%1];" : "=r"(w[0]) : "l"(from));
}
DEVICE void load_words(unsigned (&w)[2], const void* from) {
  asm volatile("ld.global.v2.b32 {%0,%1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
}
DEVICE void load_words(unsigned (&w)[4], const void* from) {
  asm volatile("ld.global.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "l"(from));
}

// The compiler would split a plain assignment into single words.
DEVICE void store_words(void* to, const unsigned (&w)[2]) {
  asm volatile("st.global.v2.b32 [%0], {%1,%2};" ::"l"(to), "r"(w[0]), "r"(w[1]));
}
DEVICE void store_words(void* to, const unsigned (&w)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
}

// Keeps the loads above it from being put off until their first use, where each would cost a round trip.
// The assembler schedules across a lone barrier, but not across a loop, even one that never runs.
DEVICE void issue_loads() {
  for (unsigned height = blockDim.y; height > 1; height /= 2) __syncwarp();
}

// This block's one T in shared memory.
template <class T>
DEVICE T& shared() {
  __shared__ T memory;
  return memory;
}

// The T of another block in the cluster, which must have started.
template <class T>
DEVICE T& shared(int block) {
  T* memory;
  asm("mapa.u64 %0, %1, %2;" : "=l"(memory) : "l"(&shared<T>()), "r"(block));
  return *memory;
}

DEVICE void announce_start() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void await_starts() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
#endif

#if TILE_BLOCKS > 1
#define CLUSTER __cluster_dims__(TILE_BLOCKS, 1, 1)
#else
#define CLUSTER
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
constexpr int SHARERS = TILE_SPLITS * TILE_BLOCKS;
constexpr int PER_WORD = 4 / sizeof(Element);

// A dot product may take its terms in any order, so each lane reads 16 adjacent bytes of Q and of K.
constexpr int DEPTH = 4 * PER_WORD;
constexpr int DEPTH_STEPS = ceil_div(D, 4 * DEPTH);

// Scores are held for one chunk of keys at a time, in tiles of eight. Deep keys leave registers for fewer.
constexpr int TILES = M <= 64 ? ceil_div(M, 8) : DEPTH_STEPS <= 4 ? 8 : DEPTH_STEPS <= 8 ? 4 : 2;
constexpr int CHUNKS = ceil_div(M, 8 * TILES);

// A lane reads WIDTH adjacent channels of V and feeds one to each of WIDTH products. It then ends up
// with 2 * WIDTH channels of each query. They are stored in pieces of at most 16 adjacent bytes.
constexpr int WIDTH = smaller(TILE_CHANNELS / 8, (TILE_WIDE ? 4 : 2) * PER_WORD);
constexpr int PIECE = smaller(2 * WIDTH, 4 * PER_WORD), PIECES = TILE_CHANNELS / (2 * PIECE);
constexpr int GROUPS = TILE_CHANNELS / (8 * WIDTH);

// Operands are requested as early as the registers allow: K and then V at the start, and more of V
// once the scores have freed K's registers.
constexpr int SPARE = (THREADS > 256 ? 128 : 255) - 36 - 8 * DEPTH_STEPS - 6 * TILES -
                      ((R > SHARERS) + (CHUNKS > 1)) * (TILE_CHANNELS / 2);
constexpr int STEP_REGISTERS = 4 * TILES, GROUP_REGISTERS = 2 * TILES * WIDTH / PER_WORD;
constexpr int EARLY_STEPS = SPARE > 0 ? smaller(DEPTH_STEPS, SPARE / STEP_REGISTERS) : 0;
constexpr int EARLY_GROUPS =
    SPARE > 0 ? smaller(GROUPS, (SPARE - EARLY_STEPS * STEP_REGISTERS) / GROUP_REGISTERS) : 0;
constexpr int MIDWAY_GROUPS = SPARE > 0 ? smaller(GROUPS, SPARE / GROUP_REGISTERS) : 0;

constexpr float LOWEST = -3.402823466e38f;
constexpr float LOG2_E = 1.442695041f;
// Keeps a probability times a weight out of FP16's subnormal range.
constexpr float GAIN = IS_HALF && (R > 1 || CHUNKS > 1) ? 1024.f : 1.f;

template <int N>
struct Words {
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
using Piece = Floats<PIECE>;

// A warp's pieces in shared memory. Lanes are innermost, so no two share a bank.
struct Slot {
  Floats<2> pairs[PIECE / 2][32];

  DEVICE void put(int lane, const Piece& piece) {
#pragma unroll
    for (int i = 0; i < PIECE / 2; ++i) pairs[i][lane] = {{piece.at[2 * i], piece.at[2 * i + 1]}};
  }
};
struct FromWarps {
  Slot slots[TILE_ROW_WARPS][PIECES][TILE_SPLITS];
};
struct FromBlocks {
  Slot slots[TILE_ROW_WARPS][ceil_div(PIECES, TILE_BLOCKS)][TILE_BLOCKS];
};

// Adds by halves, so that the bits are the same however a power of two is cut into warps and blocks.
template <int N>
DEVICE Piece add_up(const Slot* slots, int lane) {
  Piece piece;
  if constexpr (N == 1) {
#pragma unroll
    for (int i = 0; i < PIECE; ++i) piece.at[i] = slots->pairs[i / 2][lane].at[i % 2];
  } else {
    const Piece low = add_up<N / 2>(slots, lane), high = add_up<N - N / 2>(slots + N / 2, lane);
#pragma unroll
    for (int i = 0; i < PIECE; ++i) piece.at[i] = low.at[i] + high.at[i];
  }
  return piece;
}

DEVICE unsigned load_word(const void* from) {
  unsigned word[1];
  load_words(word, from);
  return word[0];
}

// N elements from `column` of a row of LENGTH, and zeros past its end. Callers cover rows in steps of SPAN.
template <int N, int LENGTH, int SPAN, class T>
DEVICE Words<N * sizeof(T) / 4> load(const T* from, int column) {
  Words<N * sizeof(T) / 4> vector = {};
  if constexpr (LENGTH % N == 0) {
    if (LENGTH % SPAN == 0 || column < LENGTH) load_words(vector.at, from);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (column + i >= LENGTH) continue;
      if constexpr (sizeof(T) == 4)
        vector.at[i] = load_word(from + i);
      else
        vector.at[i / 2] |= unsigned(from[i]) << 16 * (i % 2);
    }
  }
  return vector;
}

DEVICE void store(Element* row, int column, const Piece& values, float scale) {
  Words<PIECE / PER_WORD> vector;
#pragma unroll
  for (int i = 0; i < PIECE / PER_WORD; ++i)
    vector.at[i] =
        IS_HALF ? pack_halves(values.at[PER_WORD * i] * scale, values.at[PER_WORD * (i + 1) - 1] * scale)
                : __float_as_uint(values.at[i] * scale);
  if constexpr (C % PIECE == 0) {
    if (C % TILE_CHANNELS == 0 || column < C) store_words(row + column, vector.at);
  } else {
#pragma unroll
    for (int i = 0; i < PIECE; ++i)
      if (column + i < C) row[column + i] = Element(vector.at[i / PER_WORD] >> 16 * (i % PER_WORD));
  }
}

// An FP32 value is the sum of the 11 bits that TF32 holds and the rest.
DEVICE unsigned tf32_top(unsigned x) { return x & 0xffffe000u; }
DEVICE unsigned tf32_rest(unsigned x) {
  return __float_as_uint(__uint_as_float(x) - __uint_as_float(tf32_top(x)));
}

// c += a b. Three TF32 products recover nearly all of FP32's precision.
DEVICE void multiply_add(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  if constexpr (IS_HALF) {
    mma(c, a, b);
  } else {
    const unsigned a_top[] = {tf32_top(a[0]), tf32_top(a[1]), tf32_top(a[2]), tf32_top(a[3])};
    const unsigned b_top[] = {tf32_top(b[0]), tf32_top(b[1])};
    mma(c, {tf32_rest(a[0]), tf32_rest(a[1]), tf32_rest(a[2]), tf32_rest(a[3])}, b_top);
    mma(c, a_top, {tf32_rest(b[0]), tf32_rest(b[1])});
    mma(c, a_top, b_top);
  }
}

DEVICE float from_lane(float x, int flip) { return __shfl_xor_sync(0xffffffffu, x, flip); }

DEVICE bool whole_tile(int tile_start) { return M % (8 * TILES) == 0 || tile_start + 8 <= M; }

// The distance from a lane's own key to key + own_key. Keys past the end reread the last one and get no
// probability, which keeps the loads free of branches.
DEVICE int rows_to(int key, int own_key) { return whole_tile(key / 8 * 8) ? key : min(key, M - 1 - own_key); }

// A lane's first elements of one reference. The rest lie at constant offsets, which cost no instructions.
struct Reference {
  const int own_k_key, own_v_key, depth, channel;
  const Element *k, *v;
  const unsigned* bias;

  DEVICE Reference(const Element* k, const Element* v, const unsigned* bias, int first_channel, int lane)
      : own_k_key(lane / 4),
        own_v_key(lane % 4 * 2),
        depth(lane % 4 * DEPTH),
        // Wide reads are dealt out so that the four lanes of a query store adjacent pieces.
        channel(first_channel + (TILE_WIDE ? lane / 4 % 2 * 4 + lane / 8 : lane / 4) * WIDTH),
        k(k + (own_k_key * D + depth)),
        v(v + (own_v_key * C + channel)),
        bias(bias + own_v_key) {}
};

// A lane's part of one chunk of a reference.
struct Chunk {
  const Reference& from;
  const int first_key;
  Words<2> bias[TILES];
  Words<4> keys[DEPTH_STEPS][TILES];
  Values values[GROUPS];

  DEVICE Chunk(const Reference& reference, int index) : from(reference), first_key(8 * TILES * index) {
#pragma unroll
    for (int step = 0; step < EARLY_STEPS; ++step) load_keys(step);
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
      bias[tile] =
          load<2, M, 8 * TILES>(from.bias + first_key + 8 * tile, first_key + 8 * tile + from.own_v_key);
  }

  DEVICE void load_keys(int step) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
      keys[step][tile] = load<DEPTH, D, 4 * DEPTH>(
          from.k + rows_to(first_key + 8 * tile, from.own_k_key) * D + 4 * DEPTH * step,
          from.depth + 4 * DEPTH * step);
  }

  DEVICE void load_values(int group) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
      for (int i = 0; i < 2; ++i)
        values[group][tile][i] = load<WIDTH, C, TILE_CHANNELS>(
            from.v + rows_to(first_key + 8 * tile + i, from.own_v_key) * C + 8 * WIDTH * group,
            from.channel + 8 * WIDTH * group);
  }

  DEVICE void score(Scores& scores, const Queries& queries) {
    Scores products = {};
#pragma unroll
    for (int step = 0; step < DEPTH_STEPS; ++step) {
      if (step >= EARLY_STEPS) load_keys(step);
      Words<4> top = queries[step][0], bottom = queries[step][1];
      if constexpr (!IS_HALF && CHUNKS > 1 && DEPTH_STEPS > 8) {
        // The compiler would keep both TF32 parts of every query from chunk to chunk, and run out of registers.
#pragma unroll
        for (int i = 0; i < 4; ++i) asm volatile("" : "+r"(top.at[i]), "+r"(bottom.at[i]));
      }
#pragma unroll
      for (int i = 0; i < 4; i += 2)
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile)
          multiply_add(products[tile], {top.at[i], bottom.at[i], top.at[i + 1], bottom.at[i + 1]},
                       {keys[step][tile].at[i], keys[step][tile].at[i + 1]});
    }
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int offset = from.own_v_key + i % 2;
        const bool real = whole_tile(first_key + 8 * tile) || first_key + 8 * tile + offset < M;
        const float minus_infinity = __uint_as_float(0xff800000u);
        scores[tile][i] = real ? products[tile][i] + __uint_as_float(bias[tile].at[i % 2]) : minus_infinity;
      }
  }
};

// The running softmax of one query. A finite first peak keeps a row of -inf free of NaN.
struct Softmax {
  float peak = LOWEST, total = 0.f;

  DEVICE float exponential(float logit) const { return fast_exp2((logit - peak) * LOG2_E); }

  // Takes in a chunk, and leaves its exponentials in place of its scores. Returns what earlier sums shrink by.
  DEVICE float absorb(Scores& scores, int row) {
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
    const float decay = CHUNKS > 1 ? exponential(previous) : 0.f;
    total = CHUNKS > 1 ? total * decay + sum : sum;
    return decay;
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
      const float (&now)[4] = p[tile];
      if constexpr (!IS_HALF) {
        multiply_add(sums[i],
                     {__float_as_uint(now[0]), __float_as_uint(now[2]), __float_as_uint(now[1]),
                      __float_as_uint(now[3])},
                     {values[tile][0].at[i], values[tile][1].at[i]});
      } else if (tile + 1 < TILES) {
        const float (&next)[4] = p[tile + 1];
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

// sums += share() * softmax(Q K^T + bias) V. The share is asked for once the loads are under way.
template <class Share>
DEVICE void attend(Sums (&sums)[GROUPS], const Queries& queries, const Reference& reference, Share share) {
  Softmax softmax[2];
  Scores scores;
  // A long row's total is known only at its end, so it has sums of its own until then (the online softmax).
  Sums partial[GROUPS] = {};
  float own_share;
#pragma unroll 1
  for (int index = 0; index < CHUNKS; ++index) {
    Chunk chunk(reference, index);
#pragma unroll
    for (int group = 0; group < EARLY_GROUPS; ++group) chunk.load_values(group);
    issue_loads();
    if constexpr (CHUNKS == 1) own_share = share();
    chunk.score(scores, queries);
#pragma unroll
    for (int group = EARLY_GROUPS; group < MIDWAY_GROUPS; ++group) chunk.load_values(group);
    if constexpr (MIDWAY_GROUPS > EARLY_GROUPS) issue_loads();
    const float decay[] = {softmax[0].absorb(scores, 0), softmax[1].absorb(scores, 1)};
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[tile][i] *= CHUNKS > 1 ? GAIN : softmax[i / 2].scale(own_share);
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      if (group >= MIDWAY_GROUPS) chunk.load_values(group);
      if constexpr (CHUNKS > 1) {
#pragma unroll
        for (int i = 0; i < 4 * WIDTH; ++i) partial[group][i / 4][i % 4] *= decay[i % 4 / 2];
        accumulate(partial[group], scores, chunk.values[group]);
      } else {
        accumulate(sums[group], scores, chunk.values[group]);
      }
    }
  }
  if constexpr (CHUNKS > 1) {
    own_share = share() / GAIN;
    const float scale[] = {softmax[0].scale(own_share), softmax[1].scale(own_share)};
#pragma unroll
    for (int group = 0; group < GROUPS; ++group)
#pragma unroll
      for (int i = 0; i < 4 * WIDTH; ++i)
        sums[group][i / 4][i % 4] += partial[group][i / 4][i % 4] * scale[i % 4 / 2];
  }
}

// What turns a weight into a share, given each lane's part of the weights' total.
DEVICE float unit_share(float total) {
#pragma unroll
  for (int flip = 16; flip > 0; flip /= 2) total += from_lane(total, flip);
  return __fdividef(GAIN, fmaxf(total, 1e-30f));
}

// Bit i of `batched` is set where input i has a batch of its own.
extern "C" __global__ void CLUSTER __launch_bounds__(THREADS, 1)
    coattention(const Element* q, const Element* k, const Element* v, const unsigned* bias,
                const float* weights, Element* out, unsigned batched) {
  if constexpr (TILE_BLOCKS > 1) announce_start();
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
  const int channel = blockIdx.x / TILE_BLOCKS * TILE_CHANNELS;
  const int block = blockIdx.x % TILE_BLOCKS;
  const int sharer = block * TILE_SPLITS + split;

  const int depth = lane % 4 * DEPTH;
  Queries queries;
#pragma unroll
  for (int step = 0; step < DEPTH_STEPS; ++step)
#pragma unroll
    for (int row = 0; row < 2; ++row)
      queries[step][row] = load<DEPTH, D, 4 * DEPTH>(
          q + (min(query + 8 * row, P - 1) * D + depth) + 4 * DEPTH * step, depth + 4 * DEPTH * step);

  const auto weight_of = [&](int r) { return __uint_as_float(load_word(weights + r)); };
  float weight = weight_of(sharer);
  float lane_total = R > 1 && lane < R ? weight_of(lane) : 0.f;
#pragma unroll
  for (int first = 32; first < R; first += 32) lane_total += first + lane < R ? weight_of(first + lane) : 0.f;

  const auto reference = [&](int r) {
    return Reference(k + r * (M * D), v + r * (M * C), bias + r * M, channel, lane);
  };
  Sums sums[GROUPS] = {};
  bool keep = true;
  if constexpr (R == SHARERS) {
    // A branch would make every load wait for the weight. Work regardless, and drop the result.
    attend(sums, queries, reference(sharer), [&] { return R > 1 ? weight * unit_share(lane_total) : GAIN; });
    keep = weight != 0.f;
  } else {
    issue_loads();
    const float unit = unit_share(lane_total);
#pragma unroll 1
    for (int r = sharer; r < R; r += SHARERS) {
      const float next = weight_of(min(r + SHARERS, R - 1));
      if (weight != 0.f) attend(sums, queries, reference(r), [&] { return weight * unit; });
      weight = next;
    }
  }

  // Even pieces belong to a lane's first query, and odd ones to its second.
  const auto own_piece = [&](int index) {
    Piece piece;
#pragma unroll
    for (int i = 0; i < PIECE; ++i) {
      const int own = index / 2 * PIECE + i;
      piece.at[i] = keep ? sums[own / (2 * WIDTH)][own % WIDTH][index % 2 * 2 + own / WIDTH % 2] : 0.f;
    }
    return piece;
  };
  const auto write = [&](int index, const Piece& piece) {
    const int row = query + index % 2 * 8;
    if (P % (16 * TILE_ROW_WARPS) == 0 || row < P)
      store(out + row * C, channel + (index / 2 * 4 + lane % 4) * PIECE, piece, 1.f / GAIN);
  };

  if constexpr (SHARERS == 1) {
#pragma unroll
    for (int index = 0; index < PIECES; ++index) write(index, own_piece(index));
  } else {
    auto& from_warps = shared<FromWarps>().slots[row_warp];
#pragma unroll
    for (int index = 0; index < PIECES; ++index) from_warps[index][split].put(lane, own_piece(index));
    __syncthreads();
    if constexpr (TILE_BLOCKS == 1) {
      for (int index = split; index < PIECES; index += TILE_SPLITS)
        write(index, add_up<TILE_SPLITS>(from_warps[index], lane));
    } else {
      // Sums are sent to the block that stores them. None is fetched, so a block may leave when it is done.
      await_starts();
      for (int index = split; index < PIECES; index += TILE_SPLITS) {
        Slot& slot = shared<FromBlocks>(index % TILE_BLOCKS).slots[row_warp][index / TILE_BLOCKS][block];
        slot.put(lane, add_up<TILE_SPLITS>(from_warps[index], lane));
      }
      sync_cluster();
      for (int index = split * TILE_BLOCKS + block; index < PIECES; index += SHARERS)
        write(index, add_up<TILE_BLOCKS>(shared<FromBlocks>().slots[row_warp][index / TILE_BLOCKS], lane));
    }
  }
}
